#pragma once

// From the masks of torch's MultiheadAttention to those of our attention.

#include "ops/transformer_layer/layer.h"

namespace leanops::ops::transformer_layer {

struct Masks {
  OptionalTensor attn_mask, padding;  // as in attention's `Operands`
  bool is_causal;
};

/// Checks an attention's masks, for queries from x and keys from `source`.
Masks masks_of(const Layer& layer, const Attention& attention, const at::Tensor& x, const at::Tensor& source);

}  // namespace leanops::ops::transformer_layer
