#include "ops/scaled_dot_product_attention/definition.h"

#include <ATen/ops/ones.h>

#include <limits>

#include "ops/common/private_op.h"
#include "ops/common/torch_internals.h"
#include "ops/dropout/args.h"

namespace leanops::ops::attention {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

at::Tensor product(const at::Tensor& a, const at::Tensor& b) {
  const internals::ExactProducts exact;
  return a.matmul(b);
}

/// In the compute dtype, with a head for each of query's.
at::Tensor widened(const at::Tensor& operand, const at::Tensor& query) {
  at::Tensor wide = operand.to(compute_dtype(query));
  const c10::SymInt heads = query.sym_size(-3), own = operand.sym_size(-3);
  if (own == heads) return wide;
  at::SymDimVector groups(operand.sym_sizes());
  groups.insert(groups.end() - 2, heads / own);
  return wide.unsqueeze(-3).expand_symint(groups).flatten(-4, -3);
}

/// Sums the gradient of a `widened` operand over each group of heads.
at::Tensor summed_to_heads_of(const at::Tensor& operand, const at::Tensor& gradient) {
  const c10::SymInt heads = gradient.sym_size(-3), own = operand.sym_size(-3);
  if (own == heads) return gradient;
  at::SymDimVector groups(gradient.sym_sizes());
  groups.end()[-3] = own;
  groups.insert(groups.end() - 2, heads / own);
  return gradient.reshape_symint(groups).sum(-3);  // The vmap behind `is_grads_batched` has no `unflatten`.
}

at::Tensor scaled_query(const Args& args) {
  return args.query.to(compute_dtype(args.query)).mul(args.scale());
}

/// `query` is scaled, and `key` is widened.
at::Tensor weights_of(const Args& args, const at::Tensor& query, const at::Tensor& key, int64_t first_query) {
  at::Tensor scores = product(query, key.mT());
  if (args.is_causal) {
    scores =
        scores.masked_fill(later_keys(scores.sym_size(-2), scores.sym_size(-1), scores.device(), first_query), kHidden);
  }
  if (!args.attn_mask && !args.padding) return scores.softmax(-1);
  for (const OptionalTensor& mask : {args.attn_mask, args.padding}) {
    if (!mask) continue;
    scores = mask->scalar_type() == at::kBool ? scores.masked_fill(mask->logical_not(), kHidden) : scores.add(*mask);
  }
  // A query that sees no key gets zeros. Filling before the softmax too keeps NaN out of its derivatives.
  const at::Tensor blind = scores.eq(kHidden).all(-1, /*keepdim=*/true);
  return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0);
}

at::Tensor dropped(const at::Tensor& weights, const Mask& mask) {
  return mask.drops() ? call(dropout::Args{weights, mask}) : weights;
}

}  // namespace

at::Tensor later_keys(const c10::SymInt& queries, const c10::SymInt& keys, at::Device device, int64_t first_query) {
  return at::ones_symint({queries, keys}, at::device(device).dtype(at::kBool)).triu(first_query + 1);
}

at::Tensor attend(const Args& args, int64_t first_query) {
  const at::Tensor weights = weights_of(args, scaled_query(args), widened(args.key, args.query), first_query);
  return product(dropped(weights, args.mask), widened(args.value, args.query));
}

// The weights are worked out again, without the statistics, since a second derivative passes through them.
Gradients attend_backward(const BackwardArgs& args, int64_t first_query) {
  const at::Tensor query = scaled_query(args), key = widened(args.key, args.query);
  const at::Tensor weights = weights_of(args, query, key, first_query), kept = dropped(weights, args.mask);
  const at::Tensor grad = args.grad.to(weights.scalar_type());
  at::Tensor grad_scores = kept.mul(product(grad, widened(args.value, args.query).mT()));
  grad_scores = grad_scores.addcmul(weights, grad_scores.sum(-1, /*keepdim=*/true), -1);
  Gradients gradients;
  if (args.query_dtype) gradients.query = product(grad_scores, key).mul(args.scale());
  if (args.key_dtype) gradients.key = summed_to_heads_of(args.key, product(grad_scores.mT(), query));
  if (args.value_dtype) gradients.value = summed_to_heads_of(args.value, product(kept.mT(), grad));
  if (args.mask_dtype) gradients.attn_mask = grad_scores.sum_to_size_symint(args.attn_mask->sym_sizes());
  return gradients;
}

Args::Result Args::definition() const {
  const at::Tensor output = attend(*this);
  return {output.to(query.scalar_type()), output.new_zeros_symint(statistics_shape())};
}

BackwardArgs::Result BackwardArgs::definition() const {
  const Gradients all = attend_backward(*this);
  return only_defined({converted(all.query, query_dtype), converted(all.key, key_dtype),
                       converted(all.value, value_dtype), converted(all.attn_mask, mask_dtype)});
}

}  // namespace leanops::ops::attention
