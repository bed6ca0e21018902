leanops_add_sources(
  SOURCES matrix.cpp gemm.cpp gradients.cpp
  CUDA cuda.cpp cublas_plans.cpp
  CUDA_KERNELS cuda/copies.cu)
