#include "ops/scaled_dot_product_attention/args.h"

#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/common/python.h"

namespace leanops::ops::attention {

void Args::check() const {
  check_aligned(*this);
  mask.check(kOp, weights_shape(), query.device());
  LEANOPS_CHECK_VALUE(!masking.fill || (std::isfinite(*masking.fill) && *masking.fill <= 0), kOp,
                      "fill must be finite and at most 0, but got ", masking.fill.value_or(0));
  for (const std::optional<int64_t>& reach : {masking.sliding.left, masking.sliding.right}) {
    LEANOPS_CHECK_VALUE(!reach || (*reach >= 0 && *reach <= INT32_MAX), kOp,
                        "each side of the window must be from 0 to 2^31 - 1, but got ", reach.value_or(0));
  }
}

Args::Result Args::allocate() const {
  // In query's layout, heads that were split off a row join again without a copy.
  return {value.sym_size(-1) == query.sym_size(-1)
              ? at::empty_like(query)
              : at::empty_symint(with_width(query, value.sym_size(-1)), query.options()),
          at::empty_symint(logsumexp_shape(), query.options().dtype(compute_dtype(query)))};
}

void BackwardArgs::check() const {
  Args::check();
  const ReferenceOperand reference(kOp, "query", query);
  const auto check_result = [&](const char* name, const at::Tensor& tensor, c10::SymIntArrayRef shape,
                                at::ScalarType dtype) {
    check_supported(kOp, name, tensor);
    reference.check_same_device(name, tensor);
    LEANOPS_CHECK_VALUE(tensor.sym_sizes() == shape && tensor.scalar_type() == dtype, kOp, name, " must be ", shape,
                        " of ", dtype_name(dtype), ", but got ", tensor.sym_sizes(), " of ",
                        dtype_name(tensor.scalar_type()));
  };
  const at::SymDimVector output_shape = with_width(query, value.sym_size(-1));
  check_result("the gradient", grad, output_shape, query.scalar_type());
  if (output) check_result("output", *output, output_shape, query.scalar_type());
  // A DTensor's logsumexp is that of its local heads, and is checked when the op reaches those.
  if (!python::is_distributed(query)) check_result("logsumexp", logsumexp, logsumexp_shape(), compute_dtype(query));
  for (const GradDtype dtype : {query_dtype, key_dtype, value_dtype}) {
    LEANOPS_CHECK_TYPE(!dtype || dtype == query.scalar_type(), kOp, "a gradient must have its operand's dtype, ",
                       dtype_name(query.scalar_type()));
  }
  check_wanted(kOp, {mask_dtype});
  LEANOPS_CHECK_TYPE(!mask_dtype || (attn_mask && mask_dtype == attn_mask->scalar_type()), kOp,
                     "the gradient of attn_mask needs an attn_mask of its dtype, ", dtype_name(*mask_dtype));
}

Gradients BackwardArgs::allocate() const {
  return {gradient_like(query, query_dtype), gradient_like(key, key_dtype), gradient_like(value, value_dtype),
          gradient_like(or_undefined(attn_mask), mask_dtype)};
}

Args padded_call(Args args, const PaddedBatch& batch) {
  batch.pad(args);
  args.real_keys = batch.keys.real_positions();
  return args;
}

BackwardArgs padded_call(BackwardArgs args, const PaddedBatch& batch) {
  Args& forward = args;
  forward = padded_call(forward, batch);
  args.grad = batch.queries.padded(args.grad);
  return args;
}

std::vector<at::Tensor> gradients(BackwardArgs saved, const at::Tensor& grad, c10::ArrayRef<GradDtype> wanted) {
  saved.grad = grad;
  saved.query_dtype = wanted[0];
  saved.key_dtype = wanted[1];
  saved.value_dtype = wanted[2];
  saved.mask_dtype = wanted[3];
  return with_undefined_grads(call(saved), {wanted[0], wanted[1], wanted[2], wanted[3]});
}

}  // namespace leanops::ops::attention
