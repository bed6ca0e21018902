#pragma once

#include <leanops/export.h>
#include <leanops/options.h>
#include <torch/nn/cloneable.h>

namespace leanops::nn {

class DropoutOptions {
 public:
  /* implicit */ DropoutOptions(double p = 0.5) : p_(p) {}

  LEANOPS_OPTION(DropoutOptions, double, p);
  LEANOPS_OPTION(DropoutOptions, bool, inplace) = false;
  /// Dimensions along which the mask repeats.
  LEANOPS_OPTION(DropoutOptions, std::vector<int64_t>, shared_dims);
  /// Draw keys on the CPU, so that one seed gives the same masks on every device.
  LEANOPS_OPTION(DropoutOptions, bool, portable) = false;
};

/// `leanops::dropout` in training, and the identity in eval.
class LEANOPS_API DropoutImpl : public torch::nn::Cloneable<DropoutImpl> {
 public:
  explicit DropoutImpl(DropoutOptions options = {});

  at::Tensor forward(const at::Tensor& x);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  DropoutOptions options;
};

TORCH_MODULE(Dropout);

}  // namespace leanops::nn
