leanops_add_sources(
  SOURCES op.cpp cpu.cpp
  CUDA cuda.cpp
  CUDA_KERNELS cuda/kernel.cu)
