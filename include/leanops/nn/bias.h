#pragma once

#include <leanops/export.h>
#include <leanops/nn/options.h>
#include <torch/nn/cloneable.h>

#include <string>

namespace leanops::nn {

class BiasOptions : public ParameterOptions<BiasOptions> {
 public:
  /* implicit */ BiasOptions(int64_t features) : features_(features) {}

  LEANOPS_OPTION(BiasOptions, int64_t, features);
  /// The dimension of the input that the bias runs along.
  LEANOPS_OPTION(BiasOptions, int64_t, dim) = -1;
  /// "auto", "native" or "cublas".
  LEANOPS_OPTION(BiasOptions, std::string, backend) = "auto";
};

/// `leanops::bias_add` with a bias that is zero at first.
class LEANOPS_API BiasImpl : public torch::nn::Cloneable<BiasImpl> {
 public:
  explicit BiasImpl(BiasOptions options);
  BiasImpl(int64_t features, int64_t dim) : BiasImpl(BiasOptions(features).dim(dim)) {}

  at::Tensor forward(const at::Tensor& x);

  void reset() override;
  void reset_parameters();
  void pretty_print(std::ostream& stream) const override;

  BiasOptions options;
  at::Tensor bias;
};

TORCH_MODULE(Bias);

}  // namespace leanops::nn
