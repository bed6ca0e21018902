leanops_add_sources(
  SOURCES op.cpp cpu.cpp ../../autograd/bias_add.cpp
  CUDA cuda.cpp)
