#include <ATen/ops/scaled_dot_product_attention.h>
#include <leanops/scaled_dot_product_attention.h>

#include <cmath>

#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/common/python.h"
#include "ops/common/torch_internals.h"
#include "ops/dropout/args.h"
#include "ops/scaled_dot_product_attention/definition.h"
#include "ops/scaled_dot_product_attention/kernel_choice.h"
#include "ops/scaled_dot_product_attention/request.h"

namespace leanops::ops::attention {
namespace {

/// Under autocast torch's function runs in the lower precision, additive mask included.
Operands autocast(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                  const OptionalTensor& attn_mask) {
  using internals::autocast;
  return {autocast(query), autocast(key), autocast(value), if_defined(autocast(or_undefined(attn_mask))), {}};
}

/// `mask_for` checks these too, but would call them p, key and x.
void check_dropout(const Request& request) {
  check_probability(request.op, request.dropout_p, "dropout_p");
  if (!request.dropout_key) return;
  const at::Tensor& key = *request.dropout_key;
  LEANOPS_CHECK_TYPE(key.scalar_type() == at::kLong || key.scalar_type() == at::kUInt64, request.op,
                     "dropout_key must be int64 or uint64, but got ", dtype_name(key.scalar_type()));
  LEANOPS_CHECK_VALUE(key.dim() == 1 && key.sym_size(0) == 2, request.op, "dropout_key must have shape [2], but got ",
                      key.sym_sizes());
  if (!key.is_cpu())
    ReferenceOperand(request.op, "query", request.operands.query).check_same_device("dropout_key", key);
}

at::Tensor with_later_keys_hidden(const at::Tensor& attn_mask, const at::Tensor& query, const at::Tensor& key) {
  const at::Tensor later = later_keys(query.sym_size(-2), key.sym_size(-2), query.device());
  return attn_mask.is_floating_point() ? attn_mask.masked_fill(later, -INFINITY) : attn_mask.masked_fill(later, false);
}

bool is_zero(const c10::SymInt& size) {
  return TORCH_GUARD_OR_FALSE(size.sym_eq(0));
}

/// Only torch's fused kernels take a mask beside `is_causal`, and a graph does not say which kernel will run.
bool torch_takes_mask_and_causal(const Request& request) {
  const Operands& in = request.operands;
  return !in.padding && !internals::is_tracing() && !internals::is_transforming() && !internals::is_wrapper(in.query) &&
         internals::attention_joins_masks(in.query, in.key, in.value, or_undefined(mask_for_torch(request)),
                                          request.dropout_p, request.enable_gqa);
}

CallFacts facts_of(const Request& request, const DeviceFacts& device, c10::SymIntArrayRef weights_shape) {
  const Operands& operands = request.operands;
  CallFacts facts = request.facts(HeadFacts::of(operands));
  facts.is_distributed = python::is_distributed(operands.query);
  facts.is_empty = std::any_of(weights_shape.begin(), weights_shape.end(), is_zero) || is_zero(facts.heads.width) ||
                   is_zero(facts.heads.value_width);
  // Asking torch takes time, and matters only if it would otherwise run the call.
  facts.has_mask_and_causal = operands.attn_mask && request.is_causal && !facts.has_sequences &&
                              choose_kernel(device, facts) == Kernel::kTorch && !torch_takes_mask_and_causal(request);
  return facts;
}

at::Tensor by_torch(const Request& request, bool merges_causal) {
  const Operands& in = request.operands;
  OptionalTensor attn_mask = mask_for_torch(request);
  if (merges_causal) attn_mask = with_later_keys_hidden(or_undefined(attn_mask), in.query, in.key);
  return at::scaled_dot_product_attention(in.query, in.key, in.value, attn_mask, request.dropout_p,
                                          request.is_causal && !merges_causal, request.scale, request.enable_gqa);
}

/// On the padded batch, so that torch draws the mask that it would for that.
at::Tensor by_torch_with_padding(Request request) {
  const PaddedBatch batch(request.operands);
  Operands& in = request.operands;
  const at::Tensor real_keys = batch.keys.real_positions();
  const OptionalTensor given = mask_for_torch(request);
  if (!given) {
    in.attn_mask = real_keys;
  } else {
    in.attn_mask = given->is_floating_point() ? given->where(real_keys, -INFINITY) : given->logical_and(real_keys);
  }
  in.padding.reset();
  batch.pad(in);
  return batch.queries.packed(by_torch(request, request.is_causal && !torch_takes_mask_and_causal(request)));
}

at::Tensor public_op(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const OptionalTensor& attn_mask, double dropout_p, bool is_causal, std::optional<double> scale,
                     bool enable_gqa, const OptionalTensor& dropout_key, const std::optional<at::Generator>& generator,
                     at::OptionalSymIntArrayRef global_size, at::OptionalSymIntArrayRef global_offset,
                     bool prefer_flash) {
  return answer({autocast(query, key, value, attn_mask), dropout_p, is_causal, scale, enable_gqa, dropout_key,
                 generator, Window{{}, global_size, global_offset}, prefer_flash});
}

}  // namespace

OptionalTensor mask_for_torch(const Request& request) {
  const Operands& operands = request.operands;
  // Only some of torch's kernels take a mask of under two dimensions.
  OptionalTensor attn_mask = with_rank(operands.attn_mask, 2);
  if (!attn_mask || !attn_mask->is_floating_point()) return attn_mask;
  if (operands.padding) attn_mask = attn_mask->where(*operands.padding, request.masking.fill.value_or(-INFINITY));
  // Only beside 16-bit queries on the CPU do torch's kernels read a float32 mask correctly.
  const at::Tensor& query = operands.query;
  return !query.is_cpu() || is_double(query) ? attn_mask->to(query.scalar_type()) : attn_mask;
}

Choice checked_choice(const Request& request) {
  at::SymDimVector shape = checked_weights_shape(request.operands, request.enable_gqa);
  check_dropout(request);
  const DeviceFacts device = DeviceFacts::of(request.operands.query.device());
  const CallFacts facts = facts_of(request, device, shape);
  return {std::move(shape), facts, choose_kernel(device, facts)};
}

at::Tensor answer(const Request& request) {
  const auto [shape, facts, kernel] = checked_choice(request);
  // At a rate of 0 this draws nothing, but still checks the generator and the window.
  Mask mask = kernel == Kernel::kTorch && !facts.asks_for_our_mask
                  ? Mask{}
                  : mask_for(request.op, request.operands.query, shape, request.dropout_p, /*training=*/true,
                             request.dropout_key, request.generator, request.window);
  if (kernel == Kernel::kTorch) {
    return facts.has_sequences ? by_torch_with_padding(request) : by_torch(request, facts.has_mask_and_causal);
  }
  Args args{aligned(request.operands, shape), std::move(mask), request.is_causal, request.scale, request.masking};
  const bool gained_heads = shape.size() == 2;
  if (gained_heads && !args.mask.index_map.empty()) args.mask.index_map.insert(args.mask.index_map.begin(), 0);
  at::Tensor output = std::get<0>(kernel == Kernel::kMath ? by_definition(args) : call(args));
  // A compiled graph saves the output without our watch, yet after a keyed call the caller may edit it. It gets a copy,
  // from an op that the compiler cannot see through.
  if (facts.asks_for_our_mask && internals::is_tracing() && kernel == Kernel::kFlash && !facts.is_distributed) {
    output = call(dropout::Args{output, {}});
  }
  return gained_heads ? output.squeeze(0) : output;
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_random(library,
                "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, "
                "Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False, *, "
                "float? scale=None, bool enable_gqa=False, Tensor? dropout_key=None, "
                "Generator? generator=None, SymInt[]? global_size=None, SymInt[]? global_offset=None, "
                "bool prefer_flash=False) -> Tensor",
                TORCH_FN(public_op));
  define_private<Args>(library);
  define_private<BackwardArgs>(library);
}

}  // namespace leanops::ops::attention

at::Tensor leanops::scaled_dot_product_attention(const at::Tensor& query, const at::Tensor& key,
                                                 const at::Tensor& value, const OptionalTensor& attn_mask,
                                                 double dropout_p, bool is_causal,
                                                 const ScaledDotProductAttentionOptions& options) {
  static const auto op = find_op<decltype(ops::attention::public_op)>("leanops::scaled_dot_product_attention");
  return op.call(query, key, value, if_defined(attn_mask), dropout_p, is_causal, options.scale(), options.enable_gqa(),
                 options.dropout_key(), options.generator(), if_given(options.global_size()),
                 if_given(options.global_offset()), options.prefer_flash());
}
