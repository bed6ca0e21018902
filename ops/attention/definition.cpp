#include "ops/attention/definition.h"

#include <ATen/ops/ones.h>

#include <limits>

#include "ops/backend.h"
#include "ops/dropout.h"

namespace leanops::plain {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

/// Autocast would round the products, which the op promises in the compute dtype.
at::Tensor product(const at::Tensor& a, const at::Tensor& b) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
  return a.matmul(b);
}

at::Tensor with_heads_of(const at::Tensor& query, const at::Tensor& operand) {
  const c10::SymInt heads = query.sym_size(-3), own = operand.sym_size(-3);
  if (own == heads) return operand;
  at::SymDimVector groups(operand.sym_sizes());
  groups.insert(groups.end() - 2, heads / own);
  return operand.unsqueeze(-3).expand_symint(groups).flatten(-4, -3);
}

at::Tensor weights_of(const Attention& attention, int64_t first_query) {
  at::Tensor scores = product(attention.query.mul(attention.scale()), attention.key.mT());
  if (attention.is_causal) scores = without_later_keys(scores, first_query);
  const at::Tensor& attn_mask = attention.attn_mask;
  if (!attn_mask.defined()) return scores.softmax(-1);
  scores = attn_mask.scalar_type() == at::kBool ? scores.masked_fill(attn_mask.logical_not(), kHidden)
                                                : scores.add(attn_mask);
  // A query that sees no key gets zeros. Filling before the softmax too keeps NaN out of its derivatives.
  const at::Tensor blind = scores.eq(kHidden).all(-1, /*keepdim=*/true);
  return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0);
}

at::Tensor dropped(const at::Tensor& weights, const Mask& mask) {
  return mask.key ? keyed::dropout(weights, *mask.key, mask.p, mask.index_map) : weights;
}

}  // namespace

Attention widened(Attention attention) {
  const at::ScalarType dtype = compute_dtype(attention.query);
  attention.query = attention.query.to(dtype);
  attention.key = with_heads_of(attention.query, attention.key.to(dtype));
  attention.value = with_heads_of(attention.query, attention.value.to(dtype));
  return attention;
}

at::Tensor summed_to_heads_of(const at::Tensor& operand, const at::Tensor& gradient) {
  const c10::SymInt heads = gradient.sym_size(-3), own = operand.sym_size(-3);
  return own == heads ? gradient : gradient.unflatten_symint(-3, {own, heads / own}).sum(-3);
}

at::Tensor without_later_keys(const at::Tensor& scores, int64_t first_query) {
  const at::Tensor later =
      at::ones_symint({scores.sym_size(-2), scores.sym_size(-1)}, at::device(scores.device()).dtype(at::kBool))
          .triu(first_query + 1);
  return scores.masked_fill(later, scores.scalar_type() == at::kBool ? 0 : kHidden);
}

at::Tensor attend(const Attention& attention, int64_t first_query) {
  return product(dropped(weights_of(attention, first_query), attention.mask), attention.value);
}

AttentionGradients attend_backward(const at::Tensor& grad, const Attention& attention, const AttentionGradients& wanted,
                                   int64_t first_query) {
  const at::Tensor weights = weights_of(attention, first_query), kept = dropped(weights, attention.mask);
  const at::Tensor grad_output = grad.to(weights.scalar_type());
  const at::Tensor weighted = kept.mul(product(grad_output, attention.value.mT()));
  const at::Tensor grad_scores = weighted.addcmul(weights, weighted.sum(-1, /*keepdim=*/true), -1);
  AttentionGradients gradients;
  if (wanted.query.defined()) gradients.query = product(grad_scores, attention.key).mul(attention.scale());
  if (wanted.key.defined()) gradients.key = product(grad_scores.mT(), attention.query.mul(attention.scale()));
  if (wanted.value.defined()) gradients.value = product(kept.mT(), grad_output);
  if (wanted.attn_mask.defined()) gradients.attn_mask = grad_scores.sum_to_size_symint(attention.attn_mask.sym_sizes());
  return gradients;
}

}  // namespace leanops::plain
