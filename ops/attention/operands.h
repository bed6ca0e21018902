#pragma once

#include "ops/optional.h"

namespace leanops {

/// query is [..., heads, L, E], key [..., heads, S, E] and value [..., heads, S, Ev].
struct AttentionOperands {
  at::Tensor query, key, value;
  at::Tensor attn_mask;  // may be undefined
};

/// Checks the operands, and returns the shape of the weights: the broadcast [..., heads], then L and S.
at::SymDimVector checked_weights_shape(const char* op, const AttentionOperands& operands, bool enable_gqa);

/// Views in which all four have one rank, of 3 or more, and query, key and value have the weights' sizes before the
/// heads. query has the weights' heads too. The heads of key and value each divide those, and attn_mask broadcasts.
AttentionOperands aligned(const AttentionOperands& operands, c10::SymIntArrayRef weights_shape);

/// A view with dimensions of size 1 in front, if it needs any to reach `rank`.
at::Tensor with_rank(at::Tensor tensor, int64_t rank);

/// The tensor's shape with another last size.
inline at::SymDimVector with_width(const at::Tensor& tensor, const c10::SymInt& width) {
  at::SymDimVector shape(tensor.sym_sizes());
  shape.back() = width;
  return shape;
}

}  // namespace leanops
