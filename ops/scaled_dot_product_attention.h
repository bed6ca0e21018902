#pragma once

// The private ops take their tensors as `aligned` leaves them. The mask runs over the weights' shape.

#include <tuple>

#include "ops/mask.h"
#include "ops/outputs.h"

namespace leanops {

/// (output, statistics). The statistics, one number a query, mean something only to the same device's backward kernel.
using AttentionOutputs = std::tuple<at::Tensor, at::Tensor>;

using ScaledDotProductAttention = AttentionOutputs(const at::Tensor& query, const at::Tensor& key,
                                                   const at::Tensor& value, const OptionalTensor& attn_mask,
                                                   const at::Tensor& dropout_key, double p,
                                                   c10::SymIntArrayRef index_map, bool is_causal,
                                                   std::optional<double> scale);

/// Gives the gradients of query, key, value and attn_mask.
using ScaledDotProductAttentionBackward = std::vector<at::Tensor>(
    const at::Tensor& grad, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
    const OptionalTensor& attn_mask, const at::Tensor& statistics, const at::Tensor& dropout_key, double p,
    c10::SymIntArrayRef index_map, bool is_causal, std::optional<double> scale, WantedAs query_dtype,
    WantedAs key_dtype, WantedAs value_dtype, WantedAs mask_dtype);

namespace keyed {
ScaledDotProductAttention scaled_dot_product_attention;
ScaledDotProductAttentionBackward scaled_dot_product_attention_backward;
}  // namespace keyed

namespace plain {
ScaledDotProductAttention scaled_dot_product_attention;
ScaledDotProductAttentionBackward scaled_dot_product_attention_backward;
}  // namespace plain

}  // namespace leanops
