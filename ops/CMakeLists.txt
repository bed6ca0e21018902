leanops_add_joined_sources(
  backend.cpp
  bias_add.cpp
  bias_dropout_add.cpp
  bias_dropout_add_norm.cpp
  checks.cpp
  cudnn_dropout.cpp
  dropout.cpp
  dropout_mask.cpp
  layout.cpp
  mask.cpp
  new_key.cpp
  scaled_dot_product_attention.cpp
  value.cpp
  value_json.cpp)

add_subdirectory(attention)
add_subdirectory(vendor)
add_subdirectory(cpu)
if(LEANOPS_WITH_CUDA)
  add_subdirectory(cuda)
  target_link_libraries(leanops PRIVATE leanops::torch_cuda)
endif()
