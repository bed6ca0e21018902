#pragma once

// What attention means, in ATen calls that hold the weights whole. Results are in the compute dtype.

#include "ops/scaled_dot_product_attention/args.h"

namespace leanops::ops::attention {

/// True where `is_causal` hides a key from a query.
at::Tensor later_keys(const c10::SymInt& queries, const c10::SymInt& keys, at::Device device, int64_t first_query = 0);

/// The call's queries may be a block of a longer call's, from `first_query` on. It has no sequences.
at::Tensor attend(const Args& args, int64_t first_query = 0);

/// The gradients of `attend` that are wanted.
Gradients attend_backward(const BackwardArgs& args, int64_t first_query = 0);

}  // namespace leanops::ops::attention
