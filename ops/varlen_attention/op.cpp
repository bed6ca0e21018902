// The op is a view of its operands for the private ops of scaled_dot_product_attention.

#include <leanops/varlen_attention.h>

#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/common/python.h"
#include "ops/scaled_dot_product_attention/request.h"

namespace leanops::ops::varlen_attention {
namespace {

constexpr const char* kOp = attention::kVarlenOp;

void check_operand(const char* name, const at::Tensor& tensor, const at::Tensor& query) {
  check_floating(kOp, name, tensor);
  ReferenceOperand(kOp, "query", query).check_same_device(name, tensor);
  LEANOPS_CHECK_TYPE(!python::is_distributed(tensor), kOp, name, " must not be a DTensor; pass its local shard");
  LEANOPS_CHECK_TYPE(tensor.scalar_type() == query.scalar_type(), kOp, name, " must be ",
                     dtype_name(query.scalar_type()), " like query, but got ", dtype_name(tensor.scalar_type()));
  LEANOPS_CHECK_VALUE(tensor.dim() == 3, kOp, name, " must be [tokens, heads, E], but its shape is ",
                      tensor.sym_sizes());
}

void check_operands(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value) {
  check_operand("query", query, query);
  check_operand("key", key, query);
  check_operand("value", value, query);
  LEANOPS_CHECK_VALUE(key.sym_size(2) == query.sym_size(2), kOp, "key must be as wide as query ", query.sym_sizes(),
                      ", but got ", key.sym_sizes());
  LEANOPS_CHECK_VALUE(value.sym_size(0) == key.sym_size(0) && value.sym_size(1) == key.sym_size(1), kOp,
                      "value must have the tokens and heads of key ", key.sym_sizes(), ", but got ", value.sym_sizes());
  const c10::SymInt heads = query.sym_size(1), key_heads = key.sym_size(1);
  LEANOPS_CHECK_VALUE(key_heads == heads || (key_heads > 0 && heads % key_heads == 0), kOp, "key has ", key_heads,
                      " heads, which must divide query's ", heads);
}

attention::SlidingWindow checked_window(at::OptionalIntArrayRef window) {
  if (!window) return {};
  LEANOPS_CHECK_VALUE(window->size() == 2 && window->front() >= -1 && window->back() >= -1, kOp,
                      "window must be (left, right), each at least 0, or -1 for no limit, but got ", *window);
  const auto side = [](int64_t reach) { return reach >= 0 && reach < INT32_MAX ? std::optional(reach) : std::nullopt; };
  return {side(window->front()), side(window->back())};
}

/// A view of [1, heads, tokens, E].
at::Tensor by_heads(const at::Tensor& tokens) {
  return tokens.transpose(0, 1).unsqueeze(0);
}

at::Tensor public_op(const at::Tensor& given_query, const at::Tensor& given_key, const at::Tensor& given_value,
                     const at::Tensor& cu_seqlens_q, const at::Tensor& cu_seqlens_k, c10::SymInt max_q,
                     c10::SymInt max_k, double dropout_p, bool is_causal, at::OptionalIntArrayRef window,
                     std::optional<double> scale, const OptionalTensor& dropout_key,
                     const std::optional<at::Generator>& generator) {
  check_storage(kOp, "query", given_query);
  check_storage(kOp, "key", given_key);
  check_storage(kOp, "value", given_value);
  using internals::autocast;
  const at::Tensor query = autocast(given_query), key = autocast(given_key), value = autocast(given_value);
  check_operands(query, key, value);
  const attention::SlidingWindow sliding = checked_window(window);
  const attention::Sequences sequences{
      {cu_seqlens_q, {}}, {cu_seqlens_k, {}}, std::vector{std::move(max_q), std::move(max_k)}};
  attention::Request request{{by_heads(query), by_heads(key), by_heads(value), {}, {}, sequences},
                             dropout_p,
                             is_causal,
                             scale,
                             /*enable_gqa=*/true,
                             dropout_key,
                             generator,
                             {}};
  request.masking.sliding = sliding;
  request.excludes_torch = true;
  request.op = kOp;
  return attention::answer(request).squeeze(0).transpose(0, 1);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_random(library,
                "varlen_attention(Tensor query, Tensor key, Tensor value, Tensor cu_seqlens_q, Tensor cu_seqlens_k, "
                "SymInt max_q, SymInt max_k, float dropout_p=0.0, bool is_causal=False, *, int[]? window=None, "
                "float? scale=None, Tensor? dropout_key=None, Generator? generator=None) -> Tensor",
                TORCH_FN(public_op));
}

}  // namespace leanops::ops::varlen_attention

at::Tensor leanops::varlen_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                     const at::Tensor& cu_seqlens_q, const at::Tensor& cu_seqlens_k, int64_t max_q,
                                     int64_t max_k, double dropout_p, bool is_causal,
                                     const VarlenAttentionOptions& options) {
  static const auto op = find_op<decltype(ops::varlen_attention::public_op)>("leanops::varlen_attention");
  const at::IntArrayRef window = options.window();
  return op.call(query, key, value, cu_seqlens_q, cu_seqlens_k, max_q, max_k, dropout_p, is_causal,
                 window.empty() ? at::OptionalIntArrayRef() : window, options.scale(), options.dropout_key(),
                 options.generator());
}
