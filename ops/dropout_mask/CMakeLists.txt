leanops_add_sources(
  SOURCES op.cpp cpu.cpp ../../autograd/dropout_mask.cpp
  CPU_KERNELS cpu/kernels.cpp
  CUDA cuda.cpp
  CUDA_KERNELS cuda/kernel.cu)
