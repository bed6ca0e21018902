target_sources(leanops PRIVATE
  bias_add.cpp
  bias_dropout_add.cpp
  bias_dropout_add_norm.cpp
  cudnn_dropout.cpp
  dropout.cpp
  dropout_mask.cpp
  scaled_dot_product_attention.cpp
  value.cpp)
