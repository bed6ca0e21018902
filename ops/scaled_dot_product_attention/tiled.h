#pragma once

#include "ops/common/devices.h"
#include "ops/scaled_dot_product_attention/operands.h"

namespace leanops::ops::attention {

/// Whether the GPU is there, is Ampere or later, and has code in this build. Only a build with CUDA defines it.
bool has_tiled_kernels(at::Device device);

/// Whether the tiled GPU kernels take operands of this dtype and these widths.
inline bool tiled_serves(const Operands& operands) {
  if constexpr (kWithCuda) {
    const at::Tensor& query = operands.query;
    const auto is_served = [](const c10::SymInt& width) { return width <= 128 && width % 8 == 0; };
    return query.is_cuda() && (query.scalar_type() == at::kBFloat16 || query.scalar_type() == at::kHalf) &&
           is_served(query.sym_size(-1)) && is_served(operands.value.sym_size(-1)) && has_tiled_kernels(query.device());
  }
  return false;
}

}  // namespace leanops::ops::attention
