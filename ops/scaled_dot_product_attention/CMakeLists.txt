leanops_add_sources(
  SOURCES op.cpp args.cpp blockwise.cpp definition.cpp operands.cpp cpu.cpp
          ../../autograd/scaled_dot_product_attention.cpp
  CPU_KERNELS cpu/kernels.cpp
  CUDA cuda.cpp)
