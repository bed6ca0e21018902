leanops_add_sources(
  CUDA generator.cpp kernels.cpp
  CUDA_KERNELS column_sums.cu epilogue.cu epilogue_dense.cu partial_sums.cu run_sums.cu)
