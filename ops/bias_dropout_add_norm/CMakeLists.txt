leanops_add_sources(
  SOURCES op.cpp cpu.cpp ../../autograd/bias_dropout_add_norm.cpp
  CUDA cuda.cpp)
