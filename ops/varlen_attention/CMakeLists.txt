leanops_add_sources(SOURCES op.cpp)
