#pragma once

#include <leanops/export.h>
#include <leanops/options.h>

#include <tuple>

namespace leanops {

class RotaryOptions {
  /// Pairs neighbouring channels, rather than each of the first half with its match in the second.
  LEANOPS_OPTION(RotaryOptions, bool, interleaved) = false;
};

/// Query and key, both [..., heads, L, E], with their first R channels rotated in pairs (RoPE). cos and sin are [L, R],
/// or have query's rank and one head.
LEANOPS_API std::tuple<at::Tensor, at::Tensor> rotary(const at::Tensor& query, const at::Tensor& key,
                                                      const at::Tensor& cos, const at::Tensor& sin,
                                                      const RotaryOptions& options = {});

}  // namespace leanops
