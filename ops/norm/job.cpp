#include "ops/norm/job.h"

#include <ATen/ops/stack.h>

#include <cmath>

#include "ops/common/checks.h"
#include "ops/common/python.h"
#include "ops/common/rows.h"

namespace leanops {
namespace {

at::Tensor row_mean(const at::Tensor& rows) {
  return rows.mean(-1, /*keepdim=*/true);
}

struct Normalised {
  at::Tensor unit, mean, rstd;
};

Normalised normalise(const at::Tensor& rows, bool centred, double eps) {
  at::Tensor deviation = rows, mean;
  if (centred) {
    // As in the kernels, a second pass takes out the rounding error of the first, which a constant row would magnify.
    const at::Tensor estimate = row_mean(rows).detach(), near = rows.sub(estimate), shift = row_mean(near);
    deviation = near.sub(shift);
    mean = estimate.add(shift);
  }
  const at::Tensor rstd = row_mean(deviation.square()).add(eps).rsqrt();
  return {deviation.mul(rstd), mean, rstd};
}

at::Tensor scaled_by(const NormScale& scale, const at::Tensor& rows) {
  if (!scale.weight.defined()) return rows;
  return rows.mul(scale.weight_offset == 0 ? scale.weight : scale.weight.to(rows.dtype()).add(scale.weight_offset));
}

}  // namespace

NormGradients NormGradients::empty(const at::Tensor& total, const Dtypes& dtypes) {
  const auto rows = [&](GradDtype dtype) {
    return dtype ? at::empty_symint(total.sym_sizes(), total.options().dtype(dtype)) : at::Tensor();
  };
  return {rows(dtypes.x), sums_along(total, -1, dtypes.bias), rows(dtypes.residual),
          sums_along(total, -1, dtypes.norm_weight), sums_along(total, -1, dtypes.norm_bias)};
}

at::Tensor empty_rstd_mean(const at::Tensor& x, bool centred, at::ScalarType dtype) {
  return at::empty_symint({centred ? 2 : 1, row_count(x.sym_sizes())}, x.options().dtype(dtype));
}

bool is_centred(const char* op, std::string_view norm) {
  return checked_choice(op, "norm", norm, {"layer", "rms"}) == 0;
}

void check_eps(const char* op, double eps) {
  LEANOPS_CHECK_VALUE(eps >= 0 && std::isfinite(eps), op, "eps must be finite and not negative, but got ", eps);
}

void check_rstd_mean(const char* op, const at::Tensor& rstd_mean, const char* name, const at::Tensor& rows,
                     at::ScalarType least) {
  check_supported(op, "rstd_mean", rstd_mean);
  ReferenceOperand(op, name, rows).check_same_device("rstd_mean", rstd_mean);
  LEANOPS_CHECK_TYPE(is_double(rstd_mean) || rstd_mean.scalar_type() == least, op, "rstd_mean must be ",
                     dtype_name(least), ", but got ", dtype_name(rstd_mean.scalar_type()));
  // A DTensor's rstd and mean are those of its local rows, and are checked when the op reaches those.
  LEANOPS_CHECK_VALUE(rstd_mean.dim() == 2 && (rstd_mean.sym_size(0) == 2 || rstd_mean.sym_size(0) == 1) &&
                          (python::is_distributed(rows) || rstd_mean.sym_size(1) == row_count(rows.sym_sizes())),
                      op, "rstd_mean must be [1 or 2, ", row_count(rows.sym_sizes()), "], but got ",
                      rstd_mean.sym_sizes());
}

std::pair<at::Tensor, at::Tensor> definition::normed(const at::Tensor& rows, const Norm& job) {
  const auto [unit, mean, rstd] = normalise(rows, job.centred, job.eps);
  const at::Tensor scaled = scaled_by(job.scale, unit);
  return {job.bias.defined() ? scaled.add(job.bias) : scaled,
          at::stack(only_defined({rstd, mean})).flatten(1).detach()};
}

// The rstd and mean are worked out again, since a second derivative passes through them.
NormGradients definition::norm_gradients(const NormBackward& job, double eps, const NormGradients::Dtypes& dtypes) {
  const at::ScalarType dtype = job.rstd_mean.scalar_type();
  const auto [unit, mean, rstd] = normalise(job.total.to(dtype), job.centred(), eps);
  at::Tensor grad = job.grad_normed.to(dtype);
  if (job.grad_copy.defined()) grad = grad.add(job.grad_copy);
  const at::Tensor scaled = scaled_by(job.scale, grad);
  const at::Tensor centred_scaled = job.centred() ? scaled.sub(row_mean(scaled)) : scaled;
  at::Tensor grad_residual = centred_scaled.sub(unit.mul(row_mean(scaled.mul(unit)))).mul(rstd);
  if (job.grad_total.defined()) grad_residual = grad_residual.add(job.grad_total);
  const at::Tensor grad_x = dropped(grad_residual, job.mask);
  return {converted(grad_x, dtypes.x), summed_along(grad_x, -1, dtypes.bias), converted(grad_residual, dtypes.residual),
          summed_along(grad.mul(unit), -1, dtypes.norm_weight), summed_along(grad, -1, dtypes.norm_bias)};
}

}  // namespace leanops
