leanops_add_joined_sources(backend.cpp blockwise.cpp definition.cpp operands.cpp)
