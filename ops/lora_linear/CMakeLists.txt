leanops_add_sources(
  SOURCES op.cpp gradients.cpp
  CUDA cuda.cpp
  CUDA_KERNELS cuda/backward.cu cuda/forward.cu)
