target_sources(leanops PRIVATE classes.cpp saved_state.cpp)
