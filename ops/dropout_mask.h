#pragma once

#include "ops/mask.h"

namespace leanops::keyed {

/// `key` is [..., 2], and the result has its leading dimensions before `size`: that is all that vmap needs.
at::Tensor dropout_mask(const at::Tensor& key, c10::SymIntArrayRef size, double p, c10::SymIntArrayRef index_map);

}  // namespace leanops::keyed
