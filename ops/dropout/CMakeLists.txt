leanops_add_sources(
  SOURCES op.cpp cpu.cpp ../../autograd/dropout.cpp
  CUDA cuda.cpp)
