#include <leanops/bias_dropout_add.h>

#include "ops/bias_add/args.h"
#include "ops/bias_dropout_add/args.h"
#include "ops/common/checks.h"
#include "ops/common/private_op.h"

namespace leanops::ops::bias_dropout_add {
namespace {

at::Tensor biased(const at::Tensor& x, const OptionalTensor& bias, at::ScalarType dtype) {
  return bias ? x.to(dtype).add(*bias) : x.to(dtype);
}

at::Tensor public_op(const at::Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual, double p,
                     bool training, std::string_view activation, const OptionalTensor& key,
                     const std::optional<at::Generator>& generator, at::OptionalSymIntArrayRef global_size,
                     at::OptionalSymIntArrayRef global_offset) {
  Args args{x, bias, residual, {}, static_cast<int64_t>(checked_activation(Args::kOp, activation))};
  args.check();
  args.mask = mask_for(Args::kOp, x, p, training, key, generator, {{}, global_size, global_offset});
  return call(args);
}

}  // namespace

void Args::check(const char* op) const {
  const ReferenceOperand reference(op, "x", x);
  reference.check_runs_along("bias", bias, -1);
  reference.check_shaped_alike("residual", residual);
  mask.check(op, x);
  checked_activation(op, activation);
}

at::Tensor Args::definition() const {
  const at::Tensor z = biased(x, bias, compute_dtype(x, bias, residual));
  at::Tensor y = definition::dropped(definition::activated(static_cast<Activation>(activation), z), mask);
  if (residual) y = y.add(*residual);
  return y.to(dtype(), /*non_blocking=*/false, /*copy=*/y.is_same(x));
}

void BackwardArgs::check() const {
  const ReferenceOperand reference(kOp, "the gradient", grad);
  reference.check_shaped_alike("x", x);
  reference.check_runs_along("bias", bias, -1);
  mask.check(kOp, grad);
  LEANOPS_CHECK_VALUE(checked_activation(kOp, activation) == Activation::kNone || x, kOp,
                      "an activation's gradient needs x");
  check_wanted(kOp, {x_dtype, bias_dtype});
  LEANOPS_CHECK_VALUE(!bias_dtype || grad.dim() > 0, kOp, "bias needs a dim to run along, but the gradient is 0-dim");
}

std::vector<at::Tensor> BackwardArgs::definition() const {
  const at::ScalarType dtype = compute_dtype(grad, x, bias);
  at::Tensor grad_x = definition::dropped(grad.to(dtype), mask);
  if (x) grad_x = definition::activation_gradient(static_cast<Activation>(activation), biased(*x, bias, dtype), grad_x);
  return only_defined({converted(grad_x, x_dtype), summed_along(grad_x, -1, bias_dtype)});
}

std::vector<at::Tensor> gradients(const BackwardArgs& args) {
  const auto& [grad, x, bias, mask, activation, x_dtype, bias_dtype] = args;
  const bool passes_through = !x && !mask.drops() && (!x_dtype || x_dtype == grad.scalar_type());
  if (!passes_through && (x_dtype || bias_dtype)) return with_undefined_grads(call(args), {x_dtype, bias_dtype});
  return {
      x_dtype ? grad : at::Tensor(),
      bias_dtype ? call(bias_add::BackwardArgs{grad, grad.dim() - 1, *bias_dtype, /*cublas=*/false}) : at::Tensor()};
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_random(library,
                "bias_dropout_add(Tensor x, Tensor? bias=None, Tensor? residual=None, float p=0.0, "
                "bool training=True, *, str activation=\"none\", Tensor? key=None, "
                "Generator? generator=None, SymInt[]? global_size=None, SymInt[]? global_offset=None) "
                "-> Tensor",
                TORCH_FN(public_op));
  define_private<Args>(library);
  define_private<BackwardArgs>(library);
}

}  // namespace leanops::ops::bias_dropout_add

at::Tensor leanops::bias_dropout_add(const at::Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual,
                                     double p, bool training, const BiasDropoutAddOptions& options) {
  static const auto op = find_op<decltype(ops::bias_dropout_add::public_op)>("leanops::bias_dropout_add");
  return op.call(x, if_defined(bias), if_defined(residual), p, training, options.activation(), options.key(),
                 options.generator(), if_given(options.global_size()), if_given(options.global_offset()));
}
