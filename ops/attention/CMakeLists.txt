target_sources(leanops PRIVATE backend.cpp blockwise.cpp definition.cpp operands.cpp)
