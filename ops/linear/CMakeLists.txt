leanops_add_sources(SOURCES op.cpp ../../autograd/linear.cpp)
