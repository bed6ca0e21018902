leanops_add_sources(
  SOURCES op.cpp cpu.cpp ../../autograd/cross_entropy.cpp
  CPU_KERNELS cpu/kernels.cpp
  CUDA cuda.cpp
  CUDA_KERNELS cuda/kernels.cu)
