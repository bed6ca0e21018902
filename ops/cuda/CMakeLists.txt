target_sources(leanops PRIVATE backend.cpp column_sums.cu dropout_mask.cu epilogue.cu norm.cu norm_backward.cu)
