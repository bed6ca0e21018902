#include "ops/scaled_dot_product_attention.h"

#include <ATen/autocast_mode.h>
#include <leanops/scaled_dot_product_attention.h>

#include <iomanip>

#include "ops/attention/definition.h"
#include "ops/backend.h"
#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/new_key.h"

namespace leanops {
namespace {

constexpr const char* kAttentionOp = "scaled_dot_product_attention";

/// Under autocast torch's function runs in the lower precision, additive mask included.
at::Tensor autocast(const at::Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  const at::DeviceType device = tensor.device().type();
  if (!at::autocast::is_autocast_available(device) || !at::autocast::is_autocast_enabled(device)) return tensor;
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), tensor, device);
}

at::Tensor by_torch(const AttentionOperands& operands, c10::SymIntArrayRef weights_shape, double dropout_p,
                    bool is_causal, std::optional<double> scale, bool enable_gqa) {
  const auto& [query, key, value, given_mask] = operands;
  // Without heads, torch's CPU kernel divides by zero. Without queries, newer torch gives the mask no gradient.
  const auto lacks = [&](int64_t dim) { return TORCH_GUARD_OR_FALSE(operands.query.sym_size(dim).sym_eq(0)); };
  if (lacks(-2) || (query.dim() > 2 && lacks(-3))) {
    return plain::attend(plain::widened({aligned(operands, weights_shape), {}, is_causal, scale})).to(query.dtype());
  }
  // Only some of torch's kernels take a mask of under two dimensions, or one together with is_causal.
  at::Tensor attn_mask = with_rank(given_mask, 2);
  // Only beside 16-bit queries on the CPU do torch's kernels read a float32 mask correctly.
  if (attn_mask.defined() && attn_mask.is_floating_point() && (!query.is_cpu() || query.scalar_type() == at::kDouble)) {
    attn_mask = attn_mask.to(query.scalar_type());
  }
  if (attn_mask.defined() && is_causal) {
    at::SymDimVector shape = with_width(attn_mask, key.sym_size(-2));
    shape.end()[-2] = query.sym_size(-2);
    attn_mask = plain::without_later_keys(attn_mask.expand_symint(shape));
  }
  return at::scaled_dot_product_attention(query, key, value, if_defined(attn_mask), dropout_p,
                                          is_causal && !attn_mask.defined(), scale, enable_gqa);
}

/// On a GPU torch's fused kernels store no mask either, and are faster than ours. They divide by 1 - p.
bool torch_may_drop(const at::Tensor& query, double dropout_p) {
  return !query.is_cpu() && dropout_p < 1;
}

/// `mask_for` checks these too, but would call them p, key and x.
void check_dropout(const at::Tensor& query, double dropout_p, const OptionalTensor& dropout_key) {
  LEANOPS_CHECK_VALUE(dropout_p >= 0 && dropout_p <= 1, kAttentionOp, "dropout_p must be between 0 and 1, but got ",
                      std::setprecision(16), dropout_p);
  if (!dropout_key) return;
  const at::ScalarType dtype = dropout_key->scalar_type();
  LEANOPS_CHECK_TYPE(dtype == at::kLong || dtype == at::kUInt64, kAttentionOp,
                     "dropout_key must be int64 or uint64, but got ", dtype_name(dtype));
  LEANOPS_CHECK_VALUE(dropout_key->dim() == 1 && dropout_key->sym_size(0) == 2, kAttentionOp,
                      "dropout_key must have shape [2], but got ", dropout_key->sym_sizes());
  LEANOPS_CHECK_VALUE(dropout_key->is_cpu() || dropout_key->device() == query.device(), kAttentionOp,
                      "dropout_key is on ", dropout_key->device(), ", but query is on ", query.device());
}

at::Tensor public_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const OptionalTensor& attn_mask, double dropout_p, bool is_causal,
                            std::optional<double> scale, bool enable_gqa, const OptionalTensor& dropout_key,
                            const std::optional<at::Generator>& generator, at::OptionalSymIntArrayRef global_size,
                            at::OptionalSymIntArrayRef global_offset) {
  const AttentionOperands given{autocast(query), autocast(key), autocast(value), autocast(or_undefined(attn_mask))};
  const at::SymDimVector shape = checked_weights_shape(kAttentionOp, given, enable_gqa);
  check_dropout(query, dropout_p, dropout_key);
  const bool asks_for_our_mask = dropout_key || generator || global_size || global_offset;
  if (!asks_for_our_mask && (dropout_p == 0 || torch_may_drop(query, dropout_p))) {
    return by_torch(given, shape, dropout_p, is_causal, scale, enable_gqa);
  }
  const at::Tensor like_weights = query.new_empty({}).expand_symint(shape);
  Mask mask =
      mask_for(kAttentionOp, like_weights, dropout_p, true, dropout_key, generator, {{}, global_size, global_offset});
  if (!mask.key) return by_torch(given, shape, 0, is_causal, scale, enable_gqa);

  const AttentionOperands operands = aligned(given, shape);
  const bool gained_heads = shape.size() == 2;
  if (gained_heads && !mask.index_map.empty()) mask.index_map.insert(mask.index_map.begin(), 0);
  const at::Tensor output = std::get<0>(
      keyed::scaled_dot_product_attention(operands.query, operands.key, operands.value, if_defined(operands.attn_mask),
                                          *mask.key, mask.p, mask.index_map, is_causal, scale));
  return gained_heads ? output.squeeze(0) : output;
}

AttentionOutputs attention_kernel(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                  const OptionalTensor& attn_mask, const at::Tensor& dropout_key, double p,
                                  c10::SymIntArrayRef index_map, bool is_causal, std::optional<double> scale) {
  const Attention attention{
      {query, key, value, or_undefined(attn_mask)}, {dropout_key, p, index_map.vec()}, is_causal, scale};
  // In query's layout, heads that were split off a row join again without a copy.
  at::Tensor output = value.sym_size(-1) == query.sym_size(-1)
                          ? at::empty_like(query)
                          : at::empty_symint(with_width(query, value.sym_size(-1)), query.options());
  at::Tensor statistics =
      at::empty_symint(query.sym_sizes().slice(0, query.dim() - 1), query.options().dtype(compute_dtype(query)));
  if (const AttentionBackend* backend = backend_for(attention)) backend->forward(output, statistics, attention);
  return {std::move(output), std::move(statistics)};
}

std::vector<at::Tensor> attention_backward_kernel(const at::Tensor& grad, const at::Tensor& query,
                                                  const at::Tensor& key, const at::Tensor& value,
                                                  const OptionalTensor& attn_mask, const at::Tensor& statistics,
                                                  const at::Tensor& dropout_key, double p,
                                                  c10::SymIntArrayRef index_map, bool is_causal,
                                                  std::optional<double> scale, WantedAs query_dtype, WantedAs key_dtype,
                                                  WantedAs value_dtype, WantedAs mask_dtype) {
  const Attention attention{
      {query, key, value, or_undefined(attn_mask)}, {dropout_key, p, index_map.vec()}, is_causal, scale};
  const AttentionGradients gradients{gradient_like(query, query_dtype), gradient_like(key, key_dtype),
                                     gradient_like(value, value_dtype), gradient_like(attention.attn_mask, mask_dtype)};
  if (const AttentionBackend* backend = backend_for(attention)) {
    backend->backward(gradients, grad, statistics.contiguous(), attention);
  }
  return only_defined({gradients.query, gradients.key, gradients.value, gradients.attn_mask});
}

}  // namespace

AttentionOutputs plain::scaled_dot_product_attention(const at::Tensor& query, const at::Tensor& key,
                                                     const at::Tensor& value, const OptionalTensor& attn_mask,
                                                     const at::Tensor& dropout_key, double p,
                                                     c10::SymIntArrayRef index_map, bool is_causal,
                                                     std::optional<double> scale) {
  const at::Tensor output = attend(
      widened({{query, key, value, or_undefined(attn_mask)}, {dropout_key, p, index_map.vec()}, is_causal, scale}));
  return {output.to(query.scalar_type()), output.new_zeros_symint(query.sym_sizes().slice(0, query.dim() - 1))};
}

// The weights are worked out again, without the statistics, since a second derivative passes through them.
std::vector<at::Tensor> plain::scaled_dot_product_attention_backward(
    const at::Tensor& grad, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
    const OptionalTensor& attn_mask, const at::Tensor& /*statistics*/, const at::Tensor& dropout_key, double p,
    c10::SymIntArrayRef index_map, bool is_causal, std::optional<double> scale, WantedAs query_dtype,
    WantedAs key_dtype, WantedAs value_dtype, WantedAs mask_dtype) {
  const Attention attention =
      widened({{query, key, value, or_undefined(attn_mask)}, {dropout_key, p, index_map.vec()}, is_causal, scale});
  const AttentionGradients all =
      attend_backward(grad, attention, {query, key, value, mask_dtype ? attention.attn_mask : at::Tensor()});
  return only_defined({converted(all.query, query_dtype), converted(summed_to_heads_of(key, all.key), key_dtype),
                       converted(summed_to_heads_of(value, all.value), value_dtype),
                       converted(all.attn_mask, mask_dtype)});
}

AttentionOutputs keyed::scaled_dot_product_attention(const at::Tensor& query, const at::Tensor& key,
                                                     const at::Tensor& value, const OptionalTensor& attn_mask,
                                                     const at::Tensor& dropout_key, double p,
                                                     c10::SymIntArrayRef index_map, bool is_causal,
                                                     std::optional<double> scale) {
  static const auto op = find_op<ScaledDotProductAttention>("leanops::_scaled_dot_product_attention");
  return op.call(query, key, value, attn_mask, dropout_key, p, index_map, is_causal, scale);
}

std::vector<at::Tensor> keyed::scaled_dot_product_attention_backward(
    const at::Tensor& grad, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
    const OptionalTensor& attn_mask, const at::Tensor& statistics, const at::Tensor& dropout_key, double p,
    c10::SymIntArrayRef index_map, bool is_causal, std::optional<double> scale, WantedAs query_dtype,
    WantedAs key_dtype, WantedAs value_dtype, WantedAs mask_dtype) {
  static const auto op = find_op<ScaledDotProductAttentionBackward>("leanops::_scaled_dot_product_attention_backward");
  return op.call(grad, query, key, value, attn_mask, statistics, dropout_key, p, index_map, is_causal, scale,
                 query_dtype, key_dtype, value_dtype, mask_dtype);
}

at::Tensor scaled_dot_product_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                        const OptionalTensor& attn_mask, double dropout_p, bool is_causal,
                                        const ScaledDotProductAttentionOptions& options) {
  static const auto op = find_op<decltype(public_attention)>("leanops::scaled_dot_product_attention");
  return op.call(query, key, value, if_defined(attn_mask), dropout_p, is_causal, options.scale(), options.enable_gqa(),
                 options.dropout_key(), options.generator(), if_given(options.global_size()),
                 if_given(options.global_offset()));
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_random(library,
                "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, "
                "Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False, *, "
                "float? scale=None, bool enable_gqa=False, Tensor? dropout_key=None, "
                "Generator? generator=None, SymInt[]? global_size=None, SymInt[]? global_offset=None) "
                "-> Tensor",
                TORCH_FN(public_attention));
  define_kernel(library,
                "_scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, "
                "Tensor dropout_key, float p, SymInt[] index_map, bool is_causal, float? scale) -> (Tensor, Tensor)",
                TORCH_FN(attention_kernel), TORCH_FN(plain::scaled_dot_product_attention));
  define_kernel(library,
                "_scaled_dot_product_attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value, "
                "Tensor? attn_mask, Tensor statistics, Tensor dropout_key, float p, SymInt[] index_map, "
                "bool is_causal, float? scale, ScalarType? query_dtype, ScalarType? key_dtype, "
                "ScalarType? value_dtype, ScalarType? mask_dtype) -> Tensor[]",
                TORCH_FN(attention_backward_kernel), TORCH_FN(plain::scaled_dot_product_attention_backward));
}

}  // namespace leanops
