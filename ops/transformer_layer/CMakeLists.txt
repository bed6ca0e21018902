leanops_add_sources(SOURCES layer.cpp masks.cpp op.cpp)
