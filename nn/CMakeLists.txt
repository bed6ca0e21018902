target_sources(leanops PRIVATE modules.cpp)
