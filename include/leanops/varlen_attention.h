#pragma once

#include <leanops/export.h>
#include <leanops/options.h>

namespace leanops {

class VarlenAttentionOptions {
  /// {left, right}: query i of a sequence sees its keys from i - left to i + right. A side of -1 has no limit.
  LEANOPS_OPTION(VarlenAttentionOptions, std::vector<int64_t>, window);
  /// Multiplies the scores; 1 / sqrt(query width) if unset.
  LEANOPS_OPTION(VarlenAttentionOptions, std::optional<double>, scale);
  /// Fixes the mask, as `key` does in the other ops.
  LEANOPS_OPTION(VarlenAttentionOptions, std::optional<at::Tensor>, dropout_key);
  LEANOPS_OPTION(VarlenAttentionOptions, std::optional<at::Generator>, generator);
};

/// Attention within each sequence of a batch that has no padding. The operands are [tokens, heads, E], and sequence b
/// has the rows from cu_seqlens[b] to cu_seqlens[b + 1]. The dropout mask is that of the right-padded batch,
/// [sequences, heads, max_q, max_k].
LEANOPS_API at::Tensor varlen_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                        const at::Tensor& cu_seqlens_q, const at::Tensor& cu_seqlens_k, int64_t max_q,
                                        int64_t max_k, double dropout_p = 0.0, bool is_causal = false,
                                        const VarlenAttentionOptions& options = {});

}  // namespace leanops
