#include <ATen/ops/stack.h>

#include "ops/bias_dropout_add_norm/args.h"

namespace leanops::ops::bias_dropout_add_norm {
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

}  // namespace

Args::Result Args::definition() const {
  const at::Tensor sum = total.definition();
  const auto [unit, mean, rstd] = normalise(sum.to(statistics_dtype()), centred, eps);
  const at::Tensor normed = norm_bias ? unit.mul(norm_weight).add(*norm_bias) : unit.mul(norm_weight);
  return {normed.to(out_dtype()), sum, at::stack(only_defined({rstd, mean})).flatten(1).detach()};
}

// The statistics are worked out again, since a second derivative passes through them.
BackwardArgs::Result BackwardArgs::definition() const {
  const auto [unit, mean, rstd] = normalise(total.to(statistics.scalar_type()), centred(), eps);
  const at::Tensor grad = grad_normed.to(statistics.scalar_type()), scaled = grad.mul(norm_weight);
  const at::Tensor centred_scaled = centred() ? scaled.sub(row_mean(scaled)) : scaled;
  at::Tensor grad_residual = centred_scaled.sub(unit.mul(row_mean(scaled.mul(unit)))).mul(rstd);
  if (grad_total) grad_residual = grad_residual.add(*grad_total);
  const at::Tensor grad_x = definition::dropped(grad_residual, mask);
  return only_defined({converted(grad_x, x_dtype), summed_along(grad_x, -1, bias_dtype),
                       converted(grad_residual, residual_dtype), summed_along(grad.mul(unit), -1, norm_weight_dtype),
                       summed_along(grad, -1, norm_bias_dtype)});
}

}  // namespace leanops::ops::bias_dropout_add_norm
