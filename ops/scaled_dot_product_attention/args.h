#pragma once

#include <cmath>

#include "ops/common/mask.h"
#include "ops/common/outputs.h"
#include "ops/scaled_dot_product_attention/operands.h"

namespace leanops::ops::attention {

/// The operands are as `aligned` leaves them, with any strides. The mask runs over the weights' shape.
struct Args : Operands {
  static constexpr const char* kOp = attention::kOp;
  static constexpr const char* kSchema =
      "_scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor? dropout_key, "
      "float p, SymInt[] index_map, bool is_causal, float? scale, Tensor? padding=None, float? fill=None, "
      "bool is_decomposed=False, int? window_left=None, int? window_right=None, "
      "Tensor? query_offsets=None, Tensor? key_offsets=None, Tensor? query_starts=None, Tensor? key_starts=None, "
      "SymInt[]? padded_lengths=None) -> (Tensor, Tensor)";
  /// The results are (output, logsumexp). The logsumexp, one number a query, means something only to the same kernel's
  /// backward.
  using Result = std::tuple<at::Tensor, at::Tensor>;

  Mask mask;
  bool is_causal;
  std::optional<double> given_scale;
  Masking masking{};
  OptionalTensor real_keys{};  // only from `padded_call`: whatever the fill, no other key is seen

  auto fields() {
    return std::tuple_cat(
        std::tie(query, key, value, attn_mask, mask.key, mask.p, mask.index_map, is_causal, given_scale, padding,
                 masking.fill, masking.is_decomposed, masking.sliding.left, masking.sliding.right),
        sequences.fields());
  }
  void check() const;
  Result allocate() const;
  bool is_empty() const { return false; }  // Without keys, there are still zeros to write.
  Result definition() const;

  double scale() const {
    if (given_scale) return *given_scale;
    const int64_t width = query.sym_size(-1).guard_int(__FILE__, __LINE__);
    return 1 / std::sqrt(static_cast<double>(std::max<int64_t>(width, 1)));
  }
  at::SymDimVector weights_shape() const {
    if (!sequences.are_given()) return with_width(query, key.sym_size(-2));
    return {sequences.count(), query.sym_size(1), sequences.max_q(), sequences.max_k()};
  }
  c10::SymIntArrayRef logsumexp_shape() const { return query.sym_sizes().slice(0, query.dim() - 1); }
};

/// An undefined gradient is not wanted.
struct Gradients {
  at::Tensor query, key, value, attn_mask;

  std::vector<at::Tensor> result() const { return only_defined({query, key, value, attn_mask}); }
};

struct BackwardArgs : Args {
  static constexpr const char* kSchema =
      "_scaled_dot_product_attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor? attn_mask, "
      "Tensor logsumexp, Tensor? dropout_key, float p, SymInt[] index_map, bool is_causal, float? scale, "
      "ScalarType? query_dtype, ScalarType? key_dtype, ScalarType? value_dtype, ScalarType? mask_dtype, "
      "Tensor? padding=None, Tensor? output=None, float? fill=None, bool is_decomposed=False, "
      "int? window_left=None, int? window_right=None, "
      "Tensor? query_offsets=None, Tensor? key_offsets=None, Tensor? query_starts=None, Tensor? key_starts=None, "
      "SymInt[]? padded_lengths=None) -> Tensor[]";
  using Result = std::vector<at::Tensor>;

  at::Tensor grad, logsumexp;
  GradDtype query_dtype, key_dtype, value_dtype, mask_dtype;
  OptionalTensor output;  // A kernel that needs it, and does not get it, computes it again.

  auto fields() {
    return std::tuple_cat(
        std::tie(grad, query, key, value, attn_mask, logsumexp, mask.key, mask.p, mask.index_map, is_causal,
                 given_scale, query_dtype, key_dtype, value_dtype, mask_dtype, padding, output, masking.fill,
                 masking.is_decomposed, masking.sliding.left, masking.sliding.right),
        sequences.fields());
  }
  void check() const;
  Gradients allocate() const;
  Result definition() const;
};

/// The same call on the padded batch.
Args padded_call(Args args, const PaddedBatch& batch);
BackwardArgs padded_call(BackwardArgs args, const PaddedBatch& batch);

/// The gradients of query, key, value and the mask, undefined where they are not `wanted`.
std::vector<at::Tensor> gradients(BackwardArgs saved, const at::Tensor& grad, c10::ArrayRef<GradDtype> wanted);

}  // namespace leanops::ops::attention
