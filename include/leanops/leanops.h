#pragma once

// Every function and module. A file that needs only one function compiles faster with that function's header.

#include <leanops/bias_add.h>
#include <leanops/bias_dropout_add.h>
#include <leanops/bias_dropout_add_norm.h>
#include <leanops/cross_entropy.h>
#include <leanops/cudnn_dropout.h>
#include <leanops/dropout.h>
#include <leanops/dropout_mask.h>
#include <leanops/gated.h>
#include <leanops/linear.h>
#include <leanops/linear_cross_entropy.h>
#include <leanops/lora_linear.h>
#include <leanops/new_key.h>
#include <leanops/nn/bias.h>
#include <leanops/nn/bias_dropout_add.h>
#include <leanops/nn/bias_dropout_add_norm.h>
#include <leanops/nn/cudnn_dropout.h>
#include <leanops/nn/dropout.h>
#include <leanops/nn/scaled_dot_product_attention.h>
#include <leanops/nn/transformer_layers.h>
#include <leanops/nn/value.h>
#include <leanops/norm.h>
#include <leanops/rotary.h>
#include <leanops/scaled_dot_product_attention.h>
#include <leanops/value.h>
#include <leanops/varlen_attention.h>
