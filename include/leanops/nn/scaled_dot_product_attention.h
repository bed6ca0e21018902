#pragma once

#include <leanops/export.h>
#include <leanops/options.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/common.h>

namespace leanops::nn {

class ScaledDotProductAttentionOptions {
 public:
  /* implicit */ ScaledDotProductAttentionOptions(double p = 0.0) : p_(p) {}

  LEANOPS_OPTION(ScaledDotProductAttentionOptions, double, p);
  /// Draw keys on the CPU, so that one seed gives the same masks on every device.
  LEANOPS_OPTION(ScaledDotProductAttentionOptions, bool, portable) = false;
};

/// `leanops::scaled_dot_product_attention`, with dropout only in training.
class LEANOPS_API ScaledDotProductAttentionImpl : public torch::nn::Cloneable<ScaledDotProductAttentionImpl> {
 public:
  explicit ScaledDotProductAttentionImpl(ScaledDotProductAttentionOptions options = {});

  at::Tensor forward(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const at::Tensor& attn_mask = {}, bool is_causal = false,
                     std::optional<double> scale = std::nullopt, bool enable_gqa = false);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  ScaledDotProductAttentionOptions options;

 protected:
  FORWARD_HAS_DEFAULT_ARGS({3, torch::nn::AnyValue(at::Tensor())}, {4, torch::nn::AnyValue(false)},
                           {5, torch::nn::AnyValue(std::optional<double>())}, {6, torch::nn::AnyValue(false)})
};

TORCH_MODULE(ScaledDotProductAttention);

}  // namespace leanops::nn
