leanops_add_sources(SOURCES op.cpp product.cpp then_norm.cpp ../../autograd/linear.cpp)
