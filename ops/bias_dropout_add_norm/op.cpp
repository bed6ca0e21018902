#include <leanops/bias_dropout_add_norm.h>

#include "ops/bias_dropout_add_norm/args.h"
#include "ops/common/checks.h"
#include "ops/common/private_op.h"

namespace leanops::ops::bias_dropout_add_norm {
namespace {

std::tuple<at::Tensor, at::Tensor> public_op(const at::Tensor& x, const OptionalTensor& bias,
                                             const OptionalTensor& residual, const at::Tensor& norm_weight,
                                             const OptionalTensor& norm_bias, double p, bool training,
                                             std::string_view norm, double eps, std::optional<at::ScalarType> out_dtype,
                                             const OptionalTensor& key, const std::optional<at::Generator>& generator,
                                             at::OptionalSymIntArrayRef global_size,
                                             at::OptionalSymIntArrayRef global_offset) {
  const bool centred = is_centred(Args::kOp, norm);
  Args args{{x, bias, residual, {}, 0}, norm_weight, norm_bias, centred, eps, 0};
  args.out_dtype_id = static_cast<int64_t>(out_dtype.value_or(args.total.dtype()));
  args.check();
  args.total.mask = mask_for(Args::kOp, x, p, training, key, generator, {{}, global_size, global_offset});
  auto [normed, total, rstd_mean] = call(args);
  return {std::move(normed), std::move(total)};
}

}  // namespace

void Args::check() const {
  total.check(kOp);
  const ReferenceOperand reference(kOp, "x", total.x);
  reference.check_runs_along("norm_weight", norm_weight, -1);
  reference.check_runs_along("norm_bias", norm_bias, -1);
  checked_dtype(kOp, "out_dtype", out_dtype_id);
  check_eps(kOp, eps);
}

Outputs Args::allocate() const {
  const at::Tensor& x = total.x;
  return {RowMajorOutput(at::empty_like(x, out_dtype())), RowMajorOutput(total.allocate()),
          empty_rstd_mean(x, centred, rstd_mean_dtype())};
}

Args::Result Args::definition() const {
  const at::Tensor sum = total.definition();
  const auto [normed, rstd_mean] = definition::normed(sum.to(rstd_mean_dtype()), job());
  return {normed.to(out_dtype()), sum, rstd_mean};
}

void WithCopyArgs::check() const {
  Args::check();
  checked_dtype(kOp, "copy_dtype", copy_dtype_id);
  LEANOPS_CHECK_TYPE(can_copy(), kOp, "copy_dtype must have 16 bits, beside an out_dtype of float32, but got ",
                     dtype_name(copy_dtype()), " and ", dtype_name(out_dtype()));
}

OutputsWithCopy WithCopyArgs::allocate() const {
  return {Args::allocate(), at::empty_symint(total.x.sym_sizes(), total.x.options().dtype(copy_dtype()))};
}

WithCopyArgs::Result WithCopyArgs::definition() const {
  const auto [normed, sum, rstd_mean] = Args::definition();
  return {normed, sum, rstd_mean, normed.to(copy_dtype()).contiguous()};
}

void BackwardArgs::check() const {
  const ReferenceOperand reference(kOp, "total", total);
  reference.check_shaped_alike("the gradient of normed", grad_normed);
  reference.check_shaped_alike("the gradient of total", grad_total);
  reference.check_shaped_alike("the gradient of the copy", grad_copy);
  LEANOPS_CHECK_TYPE(!grad_copy || (grad_copy->element_size() == 2 && grad_normed.scalar_type() == at::kFloat), kOp,
                     "the gradient of the copy must have 16 bits, beside one of float32, but got ",
                     dtype_name(grad_copy->scalar_type()), " and ", dtype_name(grad_normed.scalar_type()));
  reference.check_runs_along("norm_weight", norm_weight, -1);
  mask.check(kOp, total);
  check_eps(kOp, eps);
  check_wanted(kOp, {x_dtype, bias_dtype, residual_dtype, norm_weight_dtype, norm_bias_dtype});
  const at::ScalarType least = compute_dtype(grad_normed, grad_total, total, norm_weight, x_dtype, bias_dtype,
                                             residual_dtype, norm_weight_dtype, norm_bias_dtype);
  check_rstd_mean(kOp, rstd_mean, "total", total, least);
}

std::vector<at::Tensor> gradients(BackwardArgs saved, const at::Tensor& grad_normed, const at::Tensor& grad_total,
                                  const at::Tensor& grad_copy, c10::ArrayRef<GradDtype> wanted) {
  const GradDtype x = wanted[0], bias = wanted[1], residual = wanted[2];
  std::vector<at::Tensor> results;
  if (!grad_normed.defined() && !grad_copy.defined()) {
    if (grad_total.defined()) {
      results = bias_dropout_add::gradients({grad_total, {}, {}, saved.mask, 0, x, bias});
      results.push_back(grad_total);
    }
    results.resize(wanted.size());
    return results;
  }
  // With nothing dropped, x and the residual have one gradient, which is written once.
  const bool shared = !saved.mask.drops() && x && x == residual;
  saved.grad_normed = grad_normed.defined() ? grad_normed : grad_copy;
  if (grad_normed.defined()) saved.grad_copy = if_defined(grad_copy);
  saved.grad_total = if_defined(grad_total);
  saved.x_dtype = x;
  saved.bias_dtype = bias;
  saved.residual_dtype = shared ? std::nullopt : residual;
  saved.norm_weight_dtype = wanted[3];
  saved.norm_bias_dtype = wanted[4];
  results = with_undefined_grads(call(saved), {x, bias, saved.residual_dtype, wanted[3], wanted[4]});
  if (shared) results[2] = results[0];
  return results;
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_random(library,
                "bias_dropout_add_norm(Tensor x, Tensor? bias, Tensor? residual, Tensor norm_weight, "
                "Tensor? norm_bias=None, float p=0.0, bool training=True, *, str norm=\"layer\", "
                "float eps=1e-05, ScalarType? out_dtype=None, Tensor? key=None, "
                "Generator? generator=None, SymInt[]? global_size=None, SymInt[]? global_offset=None) "
                "-> (Tensor, Tensor)",
                TORCH_FN(public_op));
  define_private<Args>(library);
  define_private<WithCopyArgs>(library);
  define_private<BackwardArgs>(library);
}

}  // namespace leanops::ops::bias_dropout_add_norm

std::tuple<at::Tensor, at::Tensor> leanops::bias_dropout_add_norm(
    const at::Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual, const at::Tensor& norm_weight,
    const OptionalTensor& norm_bias, double p, bool training, const BiasDropoutAddNormOptions& options) {
  static const auto op = find_op<decltype(ops::bias_dropout_add_norm::public_op)>("leanops::bias_dropout_add_norm");
  return op.call(x, if_defined(bias), if_defined(residual), norm_weight, if_defined(norm_bias), p, training,
                 options.norm(), options.eps(), options.out_dtype(), options.key(), options.generator(),
                 if_given(options.global_size()), if_given(options.global_offset()));
}
