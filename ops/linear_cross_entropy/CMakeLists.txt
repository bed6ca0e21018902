leanops_add_sources(
  SOURCES op.cpp slices.cpp cpu.cpp ../../autograd/linear_cross_entropy.cpp
  CUDA cuda.cpp
  CUDA_KERNELS cuda/rescale.cu)
