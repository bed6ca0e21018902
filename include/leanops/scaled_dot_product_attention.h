#pragma once

#include <leanops/export.h>
#include <leanops/options.h>

namespace leanops {

/// The window is over the attention weights, which are [..., heads, query length, key length].
class ScaledDotProductAttentionOptions : public WindowOptions<ScaledDotProductAttentionOptions> {
  /// Multiplies the scores; 1 / sqrt(query width) if unset.
  LEANOPS_OPTION(ScaledDotProductAttentionOptions, std::optional<double>, scale);
  /// Lets several query heads share one head of the key and value.
  LEANOPS_OPTION(ScaledDotProductAttentionOptions, bool, enable_gqa) = false;
  /// Fixes the mask, as `key` does in the other ops.
  LEANOPS_OPTION(ScaledDotProductAttentionOptions, std::optional<at::Tensor>, dropout_key);
  LEANOPS_OPTION(ScaledDotProductAttentionOptions, std::optional<at::Generator>, generator);
  /// Runs our flash kernels without dropout too, where they fit.
  LEANOPS_OPTION(ScaledDotProductAttentionOptions, bool, prefer_flash) = false;
};

/// dropout(softmax(query key^T scale + attn_mask)) value, as torch's function of this name. Backward keeps neither the
/// weights nor their mask.
LEANOPS_API at::Tensor scaled_dot_product_attention(const at::Tensor& query, const at::Tensor& key,
                                                    const at::Tensor& value,
                                                    const std::optional<at::Tensor>& attn_mask = std::nullopt,
                                                    double dropout_p = 0.0, bool is_causal = false,
                                                    const ScaledDotProductAttentionOptions& options = {});

}  // namespace leanops
