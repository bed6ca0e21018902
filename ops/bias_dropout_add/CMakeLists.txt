leanops_add_sources(
  SOURCES op.cpp cpu.cpp ../../autograd/bias_dropout_add.cpp
  CUDA cuda.cpp)
