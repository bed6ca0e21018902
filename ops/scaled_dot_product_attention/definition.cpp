#include "ops/scaled_dot_product_attention/definition.h"

#include <ATen/ops/ones.h>

#include <limits>

#include "ops/common/private_op.h"
#include "ops/common/torch_internals.h"
#include "ops/dropout/args.h"

namespace leanops::ops::attention {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

at::Tensor exact_matmul(const at::Tensor& a, const at::Tensor& b) {
  const internals::ExactMatmuls exact;
  return a.matmul(b);
}

/// In the compute dtype, with a head for each of query's.
at::Tensor upcast_for_each_head(const at::Tensor& operand, const at::Tensor& query) {
  at::Tensor wide = operand.to(compute_dtype(query));
  const c10::SymInt heads = query.sym_size(-3), own = operand.sym_size(-3);
  if (own == heads) return wide;
  at::SymDimVector groups(operand.sym_sizes());
  groups.insert(groups.end() - 2, heads / own);
  return wide.unsqueeze(-3).expand_symint(groups).flatten(-4, -3);
}

/// Sums the gradient of an operand from `upcast_for_each_head` over each group of heads.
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

struct Softmax {
  at::Tensor weights;
  at::Tensor blind;  // whether each query sees no key; undefined if all see one
};

/// `query` is scaled, and `key` is upcast, with a head for each of query's.
Softmax softmax_of(const Args& args, const at::Tensor& query, const at::Tensor& key, int64_t first_query) {
  at::Tensor scores = exact_matmul(query, key.mT());
  if (args.attn_mask && args.attn_mask->is_floating_point()) scores = scores.add(*args.attn_mask);
  if (args.masking.rounds_sum_with(args.attn_mask))
    scores = scores.to(args.query.scalar_type()).to(query.scalar_type());
  if (const OptionalTensor& seen = bool_mask_of(args)) {
    scores = scores.masked_fill(seen->logical_not(), args.masking.fill.value_or(kHidden));
  }
  if (args.is_causal) {
    scores =
        scores.masked_fill(later_keys(scores.sym_size(-2), scores.sym_size(-1), scores.device(), first_query), kHidden);
  }
  const auto [left, right] = args.masking.sliding;
  const c10::SymInt queries = scores.sym_size(-2), keys = scores.sym_size(-1);
  if (right) scores = scores.masked_fill(later_keys(queries, keys, scores.device(), first_query + *right), kHidden);
  if (left) scores = scores.where(later_keys(queries, keys, scores.device(), first_query - *left - 1), kHidden);
  if (args.real_keys) scores = scores.where(*args.real_keys, kHidden);
  if (!args.attn_mask && !left && !args.real_keys) return {scores.softmax(-1), {}};
  // A query that sees no key gets zeros. Filling before the softmax too keeps NaN out of its derivatives.
  const at::Tensor blind = scores.eq(kHidden).all(-1, /*keepdim=*/true);
  return {scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0), blind};
}

at::Tensor dropped(const at::Tensor& weights, const Mask& mask) {
  return mask.drops() ? call(dropout::Args{weights, mask}) : weights;
}

at::Tensor output_by_padding(const Args& args) {
  const PaddedBatch batch(args);
  return batch.queries.packed(attend(padded_call(args, batch)));
}

Gradients gradients_by_padding(const BackwardArgs& args) {
  const PaddedBatch batch(args);
  const auto [query, key, value, attn_mask] = attend_backward(padded_call(args, batch));
  return {batch.queries.packed(query), batch.keys.packed(key), batch.keys.packed(value), attn_mask};
}

}  // namespace

at::Tensor later_keys(const c10::SymInt& queries, const c10::SymInt& keys, at::Device device, int64_t first_query) {
  return at::ones_symint({queries, keys}, at::device(device).dtype(at::kBool)).triu(first_query + 1);
}

at::Tensor attend(const Args& args, int64_t first_query) {
  const auto [weights, blind] =
      softmax_of(args, scaled_query(args), upcast_for_each_head(args.key, args.query), first_query);
  const at::Tensor output = exact_matmul(dropped(weights, args.mask), upcast_for_each_head(args.value, args.query));
  return args.masking.is_decomposed && blind.defined() && args.key.sym_size(-2) > 0 ? output.masked_fill(blind, NAN)
                                                                                    : output;
}

// The weights are worked out again, without the logsumexp, since a second derivative passes through them.
Gradients attend_backward(const BackwardArgs& args, int64_t first_query) {
  const at::Tensor query = scaled_query(args), key = upcast_for_each_head(args.key, args.query);
  const at::Tensor weights = softmax_of(args, query, key, first_query).weights, kept = dropped(weights, args.mask);
  const at::Tensor grad = args.grad.to(weights.scalar_type());
  at::Tensor grad_scores = kept.mul(exact_matmul(grad, upcast_for_each_head(args.value, args.query).mT()));
  grad_scores = grad_scores.addcmul(weights, grad_scores.sum(-1, /*keepdim=*/true), -1);
  if (const OptionalTensor& seen = bool_mask_of(args); seen && args.masking.fill) {
    grad_scores = grad_scores.masked_fill(seen->logical_not(), 0);
  }
  Gradients gradients;
  if (args.query_dtype) gradients.query = exact_matmul(grad_scores, key).mul(args.scale());
  if (args.key_dtype) gradients.key = summed_to_heads_of(args.key, exact_matmul(grad_scores.mT(), query));
  if (args.value_dtype) gradients.value = summed_to_heads_of(args.value, exact_matmul(kept.mT(), grad));
  if (args.mask_dtype) gradients.attn_mask = grad_scores.sum_to_size_symint(args.attn_mask->sym_sizes());
  return gradients;
}

Args::Result Args::definition() const {
  const at::Tensor output = sequences.are_given() ? output_by_padding(*this) : attend(*this);
  return {output.to(query.scalar_type()), output.new_zeros_symint(logsumexp_shape())};
}

BackwardArgs::Result BackwardArgs::definition() const {
  const Gradients all = sequences.are_given() ? gradients_by_padding(*this) : attend_backward(*this);
  return only_defined({converted(all.query, query_dtype), converted(all.key, key_dtype),
                       converted(all.value, value_dtype), converted(all.attn_mask, mask_dtype)});
}

}  // namespace leanops::ops::attention
