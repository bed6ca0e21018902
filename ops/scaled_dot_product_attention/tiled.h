#pragma once

#include "ops/scaled_dot_product_attention/operands.h"

namespace leanops::ops::attention {

inline bool tiled_serves(const Operands& /*operands*/) {
  return false;
}

}  // namespace leanops::ops::attention
