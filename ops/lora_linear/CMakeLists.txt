leanops_add_sources(
  SOURCES op.cpp gradients.cpp ../../autograd/lora_linear.cpp
  CUDA cuda.cpp
  CUDA_KERNELS cuda/kernels.cu)
