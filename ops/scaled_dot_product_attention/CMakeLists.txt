leanops_add_sources(
  SOURCES op.cpp args.cpp blockwise.cpp definition.cpp kernel_choice.cpp operands.cpp packed.cpp rotated_heads.cpp
          sequences.cpp cpu.cpp ../../autograd/scaled_dot_product_attention.cpp
  CPU_KERNELS cpu/kernels.cpp
  CUDA cuda.cpp
  CUDA_KERNELS cuda/check_offsets.cu cuda/make_dropout_bits.cu cuda/make_block_mask.cu
  HOPPER_KERNELS cuda/forward.cu cuda/grad_bias.cu cuda/grad_keys.cu cuda/grad_query.cu)
