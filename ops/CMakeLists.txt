leanops_add_cpu_level(DEFAULT)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  leanops_add_cpu_level(AVX2 -mavx2 -mfma -mf16c -mno-avx256-split-unaligned-load -mno-avx256-split-unaligned-store)
  # GCC 12 warns about its own AVX-512 headers. Its if-conversion can also turn `if (flag) vector += other` on doubles
  # into an add whose lane mask is the flag, so that only the first lane changes.
  leanops_add_cpu_level(AVX512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c
    "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized$<SEMICOLON>-fno-tree-loop-if-convert>" -Wno-uninitialized)
endif()
# By flag, not by file: torch brings its own copy of the runtime, which is the one that must be loaded.
target_link_options(leanops PRIVATE "SHELL:${OpenMP_CXX_FLAGS}")
if(LEANOPS_WITH_CUDA)
  leanops_add_cuda_objects(leanops_cuda_kernels)
  target_link_libraries(leanops PRIVATE leanops::torch_cuda)
endif()

# What several ops share.
add_subdirectory(common)
add_subdirectory(cpu)
add_subdirectory(cuda)
add_subdirectory(gemm)
add_subdirectory(plan)
add_subdirectory(vendor)

add_subdirectory(bias_add)
add_subdirectory(bias_dropout_add)
add_subdirectory(bias_dropout_add_norm)
add_subdirectory(cross_entropy)
add_subdirectory(cudnn_dropout)
add_subdirectory(dropout)
add_subdirectory(dropout_mask)
add_subdirectory(gated)
add_subdirectory(linear)
add_subdirectory(lora_linear)
add_subdirectory(new_key)
add_subdirectory(norm)
add_subdirectory(rotary)
add_subdirectory(scaled_dot_product_attention)
add_subdirectory(transformer_layer)
add_subdirectory(value)
