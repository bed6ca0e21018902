#include <leanops/bias_dropout_add_norm.h>

#include <cmath>

#include "ops/bias_dropout_add_norm/args.h"
#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/common/python.h"

namespace leanops::ops::bias_dropout_add_norm {
namespace {

void check_eps(double eps) {
  LEANOPS_CHECK_VALUE(eps >= 0 && std::isfinite(eps), Args::kOp, "eps must be finite and not negative, but got ", eps);
}

c10::SymInt row_count(const at::Tensor& x) {
  c10::SymInt rows = 1;
  for (int64_t d = 0; d < x.dim() - 1; ++d) rows *= x.sym_size(d);
  return rows;
}

std::tuple<at::Tensor, at::Tensor> public_op(const at::Tensor& x, const OptionalTensor& bias,
                                             const OptionalTensor& residual, const at::Tensor& norm_weight,
                                             const OptionalTensor& norm_bias, double p, bool training,
                                             std::string_view norm, double eps, std::optional<at::ScalarType> out_dtype,
                                             const OptionalTensor& key, const std::optional<at::Generator>& generator,
                                             at::OptionalSymIntArrayRef global_size,
                                             at::OptionalSymIntArrayRef global_offset) {
  const bool centred = checked_choice(Args::kOp, "norm", norm, {"layer", "rms"}) == 0;
  Args args{{x, bias, residual, {}, 0}, norm_weight, norm_bias, centred, eps, 0};
  args.out_dtype_id = static_cast<int64_t>(out_dtype.value_or(args.total.dtype()));
  args.check();
  args.total.mask = mask_for(Args::kOp, x, p, training, key, generator, {{}, global_size, global_offset});
  auto [normed, total, statistics] = call(args);
  return {std::move(normed), std::move(total)};
}

}  // namespace

void Args::check() const {
  total.check(kOp);
  const Leader leader(kOp, "x", total.x);
  leader.check_runs_along("norm_weight", norm_weight, -1);
  leader.check_runs_along("norm_bias", norm_bias, -1);
  checked_dtype(kOp, "out_dtype", out_dtype_id);
  check_eps(eps);
}

Outputs Args::allocate() const {
  const at::Tensor& x = total.x;
  return {RowMajorOutput(at::empty_like(x, out_dtype())), RowMajorOutput(total.allocate()),
          at::empty_symint({centred ? 2 : 1, row_count(x)}, x.options().dtype(statistics_dtype()))};
}

void BackwardArgs::check() const {
  const Leader leader(kOp, "total", total);
  leader.check_shaped_alike("the gradient of normed", grad_normed);
  leader.check_shaped_alike("the gradient of total", grad_total);
  leader.check_runs_along("norm_weight", norm_weight, -1);
  mask.check(kOp, total);
  check_eps(eps);
  check_wanted(kOp, {x_dtype, bias_dtype, residual_dtype, norm_weight_dtype, norm_bias_dtype});
  const at::ScalarType least = compute_dtype(grad_normed, grad_total, total, norm_weight, x_dtype, bias_dtype,
                                             residual_dtype, norm_weight_dtype, norm_bias_dtype);
  check_served(kOp, "statistics", statistics);
  leader.check_same_device("statistics", statistics);
  LEANOPS_CHECK_TYPE(is_double(statistics) || statistics.scalar_type() == least, kOp, "statistics must be ",
                     dtype_name(least), ", but got ", dtype_name(statistics.scalar_type()));
  // A DTensor's statistics are those of its local rows, and are checked when the op reaches those.
  LEANOPS_CHECK_VALUE(statistics.dim() == 2 && (centred() || statistics.sym_size(0) == 1) &&
                          (python::is_distributed(total) || statistics.sym_size(1) == row_count(total)),
                      kOp, "statistics must be [1 or 2, ", row_count(total), "], but got ", statistics.sym_sizes());
}

Gradients BackwardArgs::allocate() const {
  const auto rows = [&](WantedAs dtype) {
    return dtype ? at::empty_symint(total.sym_sizes(), total.options().dtype(dtype)) : at::Tensor();
  };
  return {rows(x_dtype), sums_along(total, -1, bias_dtype), rows(residual_dtype),
          sums_along(total, -1, norm_weight_dtype), sums_along(total, -1, norm_bias_dtype)};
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
