#pragma once

#include <leanops/export.h>
#include <leanops/nn/options.h>
#include <torch/nn/cloneable.h>

#include <string>
#include <tuple>

namespace leanops::nn {

class BiasDropoutAddNormOptions : public ParameterOptions<BiasDropoutAddNormOptions> {
 public:
  /* implicit */ BiasDropoutAddNormOptions(int64_t features) : features_(features) {}

  LEANOPS_OPTION(BiasDropoutAddNormOptions, int64_t, features);
  LEANOPS_OPTION(BiasDropoutAddNormOptions, double, p) = 0.0;
  /// "layer" or "rms".
  LEANOPS_OPTION(BiasDropoutAddNormOptions, std::string, norm) = "layer";
  LEANOPS_OPTION(BiasDropoutAddNormOptions, double, eps) = 1e-5;
  /// Whether to have the parameter `bias`. It has no bearing on `norm_bias`.
  LEANOPS_OPTION(BiasDropoutAddNormOptions, bool, bias) = true;
  /// The dtype of `normed`; that of `total` if unset.
  LEANOPS_OPTION(BiasDropoutAddNormOptions, std::optional<at::ScalarType>, out_dtype);
  /// Draw keys on the CPU, so that one seed gives the same masks on every device.
  LEANOPS_OPTION(BiasDropoutAddNormOptions, bool, portable) = false;
};

/// `leanops::bias_dropout_add_norm` with a weight of one and biases of zero at first. It drops only in training.
class LEANOPS_API BiasDropoutAddNormImpl : public torch::nn::Cloneable<BiasDropoutAddNormImpl> {
 public:
  explicit BiasDropoutAddNormImpl(BiasDropoutAddNormOptions options);
  BiasDropoutAddNormImpl(int64_t features, double p)
      : BiasDropoutAddNormImpl(BiasDropoutAddNormOptions(features).p(p)) {}

  /// Returns (normed, total). Pass `{}` for no residual.
  std::tuple<at::Tensor, at::Tensor> forward(const at::Tensor& x, const at::Tensor& residual);

  void reset() override;
  void reset_parameters();
  void pretty_print(std::ostream& stream) const override;

  BiasDropoutAddNormOptions options;
  /// The bias is undefined without the option `bias`.
  at::Tensor bias;
  at::Tensor norm_weight;
  /// The norm's bias is undefined for "rms".
  at::Tensor norm_bias;
};

TORCH_MODULE(BiasDropoutAddNorm);

}  // namespace leanops::nn
