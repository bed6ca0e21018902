#pragma once

#include "ops/scaled_dot_product_attention/sequences.h"

namespace leanops::ops::attention {

constexpr const char* kOp = "scaled_dot_product_attention";

/// query is [..., heads, L, E], key [..., heads, S, E] and value [..., heads, S, Ev].
struct Operands {
  at::Tensor query, key, value;
  OptionalTensor attn_mask;
  OptionalTensor padding;  // a bool mask beside an additive one, so that neither need take on the shape of both
  Sequences sequences{};
};

/// Query i sees only the keys from i - left to i + right. A missing side has no limit.
struct SlidingWindow {
  std::optional<int64_t> left, right;

  bool is_given() const { return left || right; }
};

/// How masks act on the scores. By default they act as in torch's function.
struct Masking {
  /// The score, 0 or less, of a key that the bool mask hides, as by `masked_fill`. Without one it is -inf.
  std::optional<double> fill;
  /// As in attention that is written out by hand: the sum with a 16-bit bias is rounded to that dtype, and a query
  /// whose scores are all -inf gets NaN.
  bool is_decomposed = false;
  SlidingWindow sliding{};

  bool rounds_sum_with(const OptionalTensor& attn_mask) const {
    return is_decomposed && attn_mask && attn_mask->is_floating_point() && attn_mask->element_size() == 2;
  }
};

/// The bool mask among the two, if there is one.
inline const OptionalTensor& bool_mask_of(const Operands& operands) {
  return operands.attn_mask && operands.attn_mask->is_floating_point() ? operands.padding : operands.attn_mask;
}

/// Checks the operands, and returns the shape of the weights: the broadcast [..., heads], then L and S. With
/// sequences, it is that of the padded batch.
at::SymDimVector checked_weights_shape(const Operands& operands, bool enable_gqa);

/// Views in which all have one rank, of 3 or more, and query, key and value have the weights' sizes before the
/// heads. query has the weights' heads too. The heads of key and value each divide those, and the masks broadcast.
Operands aligned(const Operands& operands, c10::SymIntArrayRef weights_shape);

/// The weights' shape, with the batch that query, key and value have.
at::SymDimVector with_operands_batch(const Operands& operands, c10::SymIntArrayRef weights_shape);

/// Checks that the operands are such as `aligned` leaves them.
void check_aligned(const Operands& operands);

/// A view with dimensions of size 1 in front, if it needs any to reach `rank`.
OptionalTensor with_rank(OptionalTensor tensor, int64_t rank);

/// The padded batch that a call's sequences stand for.
struct PaddedBatch {
  explicit PaddedBatch(const Operands& packed);

  /// Pads query, key and value, and drops the sequences. The caller must hide the keys that are padding.
  void pad(Operands& operands) const;

  RowPlaces queries, keys;
};

/// The tensor's shape with another last size.
inline at::SymDimVector with_width(const at::Tensor& tensor, const c10::SymInt& width) {
  at::SymDimVector shape(tensor.sym_sizes());
  shape.back() = width;
  return shape;
}

}  // namespace leanops::ops::attention
