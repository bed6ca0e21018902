#pragma once

// What attention means, in ATen calls that hold the weights whole. Results are in the compute dtype.

#include "ops/attention/backend.h"

namespace leanops::plain {

/// The call with query, key and value in the compute dtype, and a head of key and value for each of query's.
Attention widened(Attention attention);

/// Sums the gradient of a `widened` key or value over each group of heads.
at::Tensor summed_to_heads_of(const at::Tensor& operand, const at::Tensor& gradient);

/// Hides from each row of `scores` the keys after its own position, which is `first_query` for the first row. A bool
/// tensor gets false there, and any other -inf.
at::Tensor without_later_keys(const at::Tensor& scores, int64_t first_query = 0);

/// `attention` is `widened`. Its queries may be a block of a longer call's, from `first_query` on.
at::Tensor attend(const Attention& attention, int64_t first_query = 0);

/// The gradients of `attend` that are defined in `wanted`.
AttentionGradients attend_backward(const at::Tensor& grad, const Attention& attention, const AttentionGradients& wanted,
                                   int64_t first_query = 0);

}  // namespace leanops::plain
