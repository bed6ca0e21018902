#pragma once

#include <leanops/export.h>
#include <leanops/options.h>

#include <string>

namespace leanops {

class NormOptions {
  /// "layer" or "rms".
  LEANOPS_OPTION(NormOptions, std::string, norm) = "layer";
  LEANOPS_OPTION(NormOptions, double, eps) = 1e-5;
  /// Added to the weight before that is rounded. Gemma's is 1.
  LEANOPS_OPTION(NormOptions, double, weight_offset) = 0.0;
  /// The output has the dtype of x if this is unset.
  LEANOPS_OPTION(NormOptions, std::optional<at::ScalarType>, out_dtype);
};

/// The LayerNorm or RMSNorm of x over its last dimension.
LEANOPS_API at::Tensor norm(const at::Tensor& x, const std::optional<at::Tensor>& weight = std::nullopt,
                            const std::optional<at::Tensor>& bias = std::nullopt, const NormOptions& options = {});

}  // namespace leanops
