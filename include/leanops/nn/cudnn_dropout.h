#pragma once

#include <leanops/cudnn_dropout_state.h>
#include <leanops/export.h>
#include <leanops/options.h>
#include <torch/nn/cloneable.h>

namespace leanops::nn {

class CudnnDropoutOptions {
 public:
  /* implicit */ CudnnDropoutOptions(double p = 0.5) : p_(p) {}

  LEANOPS_OPTION(CudnnDropoutOptions, double, p);
  /// With a seed the module owns a state. Without one, each call is seeded from torch's CPU generator.
  LEANOPS_OPTION(CudnnDropoutOptions, std::optional<int64_t>, seed);
};

/// `leanops::cudnn_dropout` in training, and the identity in eval. A clone, or a module that is saved and loaded, goes
/// on with the masks that the original would give next.
class LEANOPS_API CudnnDropoutImpl : public torch::nn::Cloneable<CudnnDropoutImpl> {
 public:
  explicit CudnnDropoutImpl(CudnnDropoutOptions options = {});
  CudnnDropoutImpl(double p, int64_t seed) : CudnnDropoutImpl(CudnnDropoutOptions(p).seed(seed)) {}

  at::Tensor forward(const at::Tensor& x);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

  CudnnDropoutOptions options;
  /// The state is null without a seed.
  c10::intrusive_ptr<CudnnDropoutState> state;
};

TORCH_MODULE(CudnnDropout);

}  // namespace leanops::nn
