leanops_add_sources(
  CUDA generator.cpp kernels.cpp norm.cpp
  CUDA_KERNELS column_sums.cu epilogue.cu epilogue_dense.cu norm_backward.cu norm_forward.cu partial_sums.cu
               run_sums.cu)
