#include <leanops/nn/scaled_dot_product_attention.h>
#include <leanops/scaled_dot_product_attention.h>

#include "nn/shared.h"

namespace leanops::nn {

ScaledDotProductAttentionImpl::ScaledDotProductAttentionImpl(ScaledDotProductAttentionOptions options)
    : options(options) {
  ScaledDotProductAttentionImpl::reset();
}

void ScaledDotProductAttentionImpl::reset() {
  check_probability("nn.ScaledDotProductAttention", options.p());
}

at::Tensor ScaledDotProductAttentionImpl::forward(const at::Tensor& query, const at::Tensor& key,
                                                  const at::Tensor& value, const at::Tensor& attn_mask, bool is_causal,
                                                  std::optional<double> scale, bool enable_gqa) {
  return leanops::scaled_dot_product_attention(query, key, value, attn_mask, is_training() ? options.p() : 0, is_causal,
                                               leanops::ScaledDotProductAttentionOptions()
                                                   .scale(scale)
                                                   .enable_gqa(enable_gqa)
                                                   .generator(generator_for(options.portable())));
}

void ScaledDotProductAttentionImpl::pretty_print(std::ostream& stream) const {
  print_mask(stream << "leanops::nn::ScaledDotProductAttention(", options);
  stream << ")";
}

}  // namespace leanops::nn
