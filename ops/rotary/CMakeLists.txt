leanops_add_sources(
  SOURCES op.cpp normed.cpp cpu.cpp ../../autograd/rotary.cpp
  CPU_KERNELS cpu/kernels.cpp
  CUDA cuda.cpp
  CUDA_KERNELS cuda/kernels.cu cuda/normed.cu)
