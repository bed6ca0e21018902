#pragma once

#include <leanops/export.h>
#include <leanops/options.h>

#include <string>
#include <tuple>

namespace leanops {

class BiasDropoutAddNormOptions : public KeyOptions<BiasDropoutAddNormOptions> {
  /// "layer" or "rms".
  LEANOPS_OPTION(BiasDropoutAddNormOptions, std::string, norm) = "layer";
  LEANOPS_OPTION(BiasDropoutAddNormOptions, double, eps) = 1e-5;
  /// The dtype of `normed`; that of `total` if unset.
  LEANOPS_OPTION(BiasDropoutAddNormOptions, std::optional<at::ScalarType>, out_dtype);
};

/// Returns (normed, total) in one pass: total = residual + dropout(x + bias), normed over the last dimension.
LEANOPS_API std::tuple<at::Tensor, at::Tensor> bias_dropout_add_norm(
    const at::Tensor& x, const std::optional<at::Tensor>& bias, const std::optional<at::Tensor>& residual,
    const at::Tensor& norm_weight, const std::optional<at::Tensor>& norm_bias = std::nullopt, double p = 0.0,
    bool training = true, const BiasDropoutAddNormOptions& options = {});

}  // namespace leanops
