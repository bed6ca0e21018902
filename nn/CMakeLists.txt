leanops_add_unit(
  bias.cpp
  bias_dropout_add.cpp
  bias_dropout_add_norm.cpp
  cudnn_dropout.cpp
  dropout.cpp
  scaled_dot_product_attention.cpp
  value.cpp)
