#pragma once

#include <leanops/export.h>
#include <leanops/nn/options.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/common.h>

#include <string>

namespace leanops::nn {

class BiasDropoutAddOptions : public ParameterOptions<BiasDropoutAddOptions> {
 public:
  /* implicit */ BiasDropoutAddOptions(int64_t features) : features_(features) {}

  LEANOPS_OPTION(BiasDropoutAddOptions, int64_t, features);
  LEANOPS_OPTION(BiasDropoutAddOptions, double, p) = 0.0;
  /// "none", "relu", "gelu", "gelu_tanh" or "silu".
  LEANOPS_OPTION(BiasDropoutAddOptions, std::string, activation) = "none";
  /// Whether to have the parameter `bias`.
  LEANOPS_OPTION(BiasDropoutAddOptions, bool, bias) = true;
  /// Draw keys on the CPU, so that one seed gives the same masks on every device.
  LEANOPS_OPTION(BiasDropoutAddOptions, bool, portable) = false;
};

/// `leanops::bias_dropout_add` with a bias that is zero at first. It drops only in training.
class LEANOPS_API BiasDropoutAddImpl : public torch::nn::Cloneable<BiasDropoutAddImpl> {
 public:
  explicit BiasDropoutAddImpl(BiasDropoutAddOptions options);
  BiasDropoutAddImpl(int64_t features, double p) : BiasDropoutAddImpl(BiasDropoutAddOptions(features).p(p)) {}

  at::Tensor forward(const at::Tensor& x, const at::Tensor& residual = {});

  void reset() override;
  void reset_parameters();
  void pretty_print(std::ostream& stream) const override;

  BiasDropoutAddOptions options;
  /// The bias is undefined without the option `bias`.
  at::Tensor bias;

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())})
};

TORCH_MODULE(BiasDropoutAdd);

}  // namespace leanops::nn
