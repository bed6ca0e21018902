leanops_add_sources(
  SOURCES op.cpp cpu.cpp json.cpp ../../autograd/value.cpp
  CUDA cuda.cpp)
