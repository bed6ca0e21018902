leanops_add_sources(
  SOURCES packing.cpp take_rows.cpp cpu.cpp skipped_gradient.cpp ../../autograd/take_rows.cpp
  CUDA cuda.cpp
  CUDA_KERNELS cuda/kernels.cu)
