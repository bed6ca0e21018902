leanops_add_sources(
  SOURCES op.cpp cpu.cpp ../../autograd/norm.cpp
  CUDA cuda.cpp)
