#pragma once

// From packed rows to the query, key and value of an attention that reads them apart, as torch's does. Backward
// rotates their gradients straight into one packed tensor.

#include "ops/scaled_dot_product_attention/packed.h"

namespace leanops::ops::attention {

using Heads = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

struct RotatedHeadsArgs {
  using Result = Heads;

  at::Tensor packed;  // backward needs it only for the norms
  HeadLayout layout;
  Rotation rotation;
  bool in_place;

  auto fields() {
    rotary::HeadNorms& norms = rotation.norms;
    return std::tie(packed, norms.query_weight, norms.key_weight, norms.eps, norms.weight_offset, rotation.cos,
                    rotation.sin, rotation.interleaved, layout.heads, layout.batch_first, layout.key_heads);
  }
  /// It takes only rows with a batch, and a rotation that `is_fixed`.
  Heads run() const;
  Heads definition() const;

  /// Those of `packed` and of the two weights. Some of `grads` may be undefined.
  std::vector<at::Tensor> gradients(std::vector<at::Tensor> grads, GradDtype query_weight_dtype,
                                    GradDtype key_weight_dtype) const;
};

}  // namespace leanops::ops::attention
