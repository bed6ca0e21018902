leanops_add_sources(
  SOURCES op.cpp matrix.cpp gemm.cpp gradients.cpp then_norm.cpp ../../autograd/linear.cpp
  CUDA cuda.cpp
  CUDA_KERNELS cuda/copies.cu)
