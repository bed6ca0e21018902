#pragma once

#include "ops/common/devices.h"
#include "ops/scaled_dot_product_attention/operands.h"

namespace leanops::ops::attention {

/// Whether the GPU is there, is Ampere or later, and has code in this build. Only a build with CUDA defines it.
bool has_tiled_kernels(at::Device device);

/// Whether the tiled GPU kernels take heads of this dtype and width.
inline bool tiled_serves(at::Device device, at::ScalarType dtype, const c10::SymInt& width) {
  if constexpr (kWithCuda) {
    return device.is_cuda() && (dtype == at::kBFloat16 || dtype == at::kHalf) && width <= 128 && width % 8 == 0 &&
           has_tiled_kernels(device);
  }
  return false;
}

inline bool tiled_serves(const Operands& operands) {
  const at::Tensor& query = operands.query;
  return tiled_serves(query.device(), query.scalar_type(), query.sym_size(-1)) &&
         tiled_serves(query.device(), query.scalar_type(), operands.value.sym_size(-1));
}

}  // namespace leanops::ops::attention
