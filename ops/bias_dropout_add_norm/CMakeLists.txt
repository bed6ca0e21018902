leanops_add_sources(
  SOURCES op.cpp definition.cpp cpu.cpp ../../autograd/bias_dropout_add_norm.cpp
  CPU_KERNELS cpu/kernels.cpp
  CUDA cuda.cpp
  CUDA_KERNELS cuda/backward.cu cuda/forward.cu)
