#include "ops/bias_dropout_add_norm.h"

#include <ATen/ops/stack.h>
#include <leanops/bias_dropout_add_norm.h>

#include <cmath>

#include "ops/backend.h"
#include "ops/bias_dropout_add.h"
#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/dropout.h"

namespace leanops {
namespace {

std::tuple<at::Tensor, at::Tensor> public_norm(
    const at::Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual, const at::Tensor& norm_weight,
    const OptionalTensor& norm_bias, double p, bool training, std::string_view norm, double eps,
    std::optional<at::ScalarType> out_dtype, const OptionalTensor& key, const std::optional<at::Generator>& generator,
    at::OptionalSymIntArrayRef global_size, at::OptionalSymIntArrayRef global_offset) {
  constexpr const char* op = "bias_dropout_add_norm";
  check_addends(op, x, bias, residual);
  check_runs_along(op, "norm_weight", norm_weight, x, -1);
  if (norm_bias) check_runs_along(op, "norm_bias", *norm_bias, x, -1);
  if (out_dtype) check_floating(op, "out_dtype", *out_dtype);
  const bool centred = checked_norm_is_centred(op, norm, eps);
  const Mask mask = mask_for(op, x, p, training, key, generator, {{}, global_size, global_offset});
  const auto out_dtype_id = static_cast<int64_t>(out_dtype.value_or(residual.value_or(x).scalar_type()));
  auto [normed, total, statistics] = keyed::bias_dropout_add_norm(x, bias, residual, norm_weight, norm_bias, mask.key,
                                                                  mask.p, mask.index_map, centred, eps, out_dtype_id);
  return {std::move(normed), std::move(total)};
}

at::Tensor contiguous(const OptionalTensor& tensor) {
  return tensor ? tensor->contiguous() : at::Tensor();
}

/// The norm kernels write whole rows in order, so an output in another format is copied from a contiguous stand-in.
class RowMajorOutput {
 public:
  explicit RowMajorOutput(const at::Tensor& output)
      : output_(output), rows_(output.is_contiguous() ? output : at::empty(output.sizes(), output.options())) {}

  const at::Tensor& rows() const { return rows_; }

  void finish() const {
    if (!rows_.is_same(output_)) output_.copy_(rows_);
  }

 private:
  at::Tensor output_, rows_;
};

c10::SymInt row_count(const at::Tensor& x) {
  c10::SymInt rows = 1;
  for (int64_t d = 0; d < x.dim() - 1; ++d) rows *= x.sym_size(d);
  return rows;
}

NormOutputs norm_kernel(const at::Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual,
                        const at::Tensor& norm_weight, const OptionalTensor& norm_bias, const OptionalTensor& key,
                        double p, c10::SymIntArrayRef index_map, bool centred, double eps, int64_t out_dtype_id) {
  const auto out_dtype = static_cast<at::ScalarType>(out_dtype_id);
  at::Tensor normed = at::empty_like(x, out_dtype), total = at::empty_like(x, residual.value_or(x).scalar_type());
  const at::ScalarType dtype =
      compute_dtype(x, or_undefined(bias), normed, total, norm_weight, or_undefined(norm_bias));
  at::Tensor statistics = at::empty_symint({centred ? 2 : 1, row_count(x)}, x.options().dtype(dtype));
  if (const Backend* backend = backend_for(x)) {
    const RowMajorOutput normed_output(normed), total_output(total);
    backend->norm(normed_output.rows(),
                  {x.contiguous(), contiguous(bias), contiguous(residual), Mask{key, p, index_map.vec()}},
                  {total_output.rows(), norm_weight.contiguous(), contiguous(norm_bias), statistics, eps});
    normed_output.finish();
    total_output.finish();
  }
  return {std::move(normed), std::move(total), std::move(statistics)};
}

std::vector<at::Tensor> norm_backward_kernel(const at::Tensor& grad_normed, const OptionalTensor& grad_total,
                                             const at::Tensor& total, const at::Tensor& statistics,
                                             const at::Tensor& norm_weight, const OptionalTensor& key, double p,
                                             c10::SymIntArrayRef index_map, double eps, WantedAs x_dtype,
                                             WantedAs bias_dtype, WantedAs residual_dtype, WantedAs norm_weight_dtype,
                                             WantedAs norm_bias_dtype) {
  const at::Tensor rows = total.contiguous();
  const NormGradients grads{gradient_like(rows, x_dtype), gradient_like(rows, residual_dtype),
                            sums_along(rows, -1, bias_dtype), sums_along(rows, -1, norm_weight_dtype),
                            sums_along(rows, -1, norm_bias_dtype)};
  if (const Backend* backend = backend_for(rows)) {
    backend->norm_backward(grads, grad_normed.contiguous(), contiguous(grad_total), {key, p, index_map.vec()},
                           {rows, norm_weight.contiguous(), {}, statistics.contiguous(), eps});
  }
  return only_defined({grads.x, grads.bias, grads.residual, grads.norm_weight, grads.norm_bias});
}

at::Tensor row_mean(const at::Tensor& rows) {
  return rows.mean(-1, /*keepdim=*/true);
}

struct Normalised {
  at::Tensor unit, mean, rstd;
};

Normalised normalise(const at::Tensor& rows, bool centred, double eps) {
  const at::Tensor mean = centred ? row_mean(rows) : at::Tensor();
  const at::Tensor deviation = centred ? rows.sub(mean) : rows;
  const at::Tensor rstd = row_mean(deviation.square()).add(eps).rsqrt();
  return {deviation.mul(rstd), mean, rstd};
}

}  // namespace

bool checked_norm_is_centred(const char* op, std::string_view norm, double eps) {
  LEANOPS_CHECK_VALUE(eps >= 0 && std::isfinite(eps), op, "eps must be finite and not negative, but got ", eps);
  return checked_choice(op, "norm", norm, {"layer", "rms"}) == 0;
}

NormOutputs plain::bias_dropout_add_norm(const at::Tensor& x, const OptionalTensor& bias,
                                         const OptionalTensor& residual, const at::Tensor& norm_weight,
                                         const OptionalTensor& norm_bias, const OptionalTensor& key, double p,
                                         c10::SymIntArrayRef index_map, bool centred, double eps,
                                         int64_t out_dtype_id) {
  const auto out_dtype = static_cast<at::ScalarType>(out_dtype_id);
  const at::Tensor total =
      plain::bias_dropout_add(x, bias, residual, key, p, index_map, static_cast<int64_t>(Activation::kNone));
  const at::ScalarType dtype = c10::promoteTypes(compute_dtype(total, norm_weight, or_undefined(norm_bias)), out_dtype);
  const auto [unit, mean, rstd] = normalise(total.to(dtype), centred, eps);
  const at::Tensor normed = norm_bias ? unit.mul(norm_weight).add(*norm_bias) : unit.mul(norm_weight);
  return {normed.to(out_dtype), total, at::stack(only_defined({rstd, mean})).flatten(1).detach()};
}

std::vector<at::Tensor> plain::bias_dropout_add_norm_backward(
    const at::Tensor& grad_normed, const OptionalTensor& grad_total, const at::Tensor& total,
    const at::Tensor& statistics, const at::Tensor& norm_weight, const OptionalTensor& key, double p,
    c10::SymIntArrayRef index_map, double eps, WantedAs x_dtype, WantedAs bias_dtype, WantedAs residual_dtype,
    WantedAs norm_weight_dtype, WantedAs norm_bias_dtype) {
  // The statistics are worked out again, since a second derivative passes through them.
  const bool centred = statistics.sym_size(0) == 2;
  const auto [unit, mean, rstd] = normalise(total.to(statistics.scalar_type()), centred, eps);
  const at::Tensor grad = grad_normed.to(statistics.scalar_type()), scaled = grad.mul(norm_weight);
  const at::Tensor centred_scaled = centred ? scaled.sub(row_mean(scaled)) : scaled;
  at::Tensor grad_residual = centred_scaled.sub(unit.mul(row_mean(scaled.mul(unit)))).mul(rstd);
  if (grad_total) grad_residual = grad_residual.add(*grad_total);
  const at::Tensor grad_x = key ? plain::dropout(grad_residual, *key, p, index_map) : grad_residual;
  return only_defined({converted(grad_x, x_dtype), plain_column_sums(grad_x, bias_dtype),
                       converted(grad_residual, residual_dtype), plain_column_sums(grad.mul(unit), norm_weight_dtype),
                       plain_column_sums(grad, norm_bias_dtype)});
}

NormOutputs keyed::bias_dropout_add_norm(const at::Tensor& x, const OptionalTensor& bias,
                                         const OptionalTensor& residual, const at::Tensor& norm_weight,
                                         const OptionalTensor& norm_bias, const OptionalTensor& key, double p,
                                         c10::SymIntArrayRef index_map, bool centred, double eps,
                                         int64_t out_dtype_id) {
  static const auto op = find_op<BiasDropoutAddNorm>("leanops::_bias_dropout_add_norm");
  return op.call(x, bias, residual, norm_weight, norm_bias, key, p, index_map, centred, eps, out_dtype_id);
}

std::vector<at::Tensor> keyed::bias_dropout_add_norm_backward(
    const at::Tensor& grad_normed, const OptionalTensor& grad_total, const at::Tensor& total,
    const at::Tensor& statistics, const at::Tensor& norm_weight, const OptionalTensor& key, double p,
    c10::SymIntArrayRef index_map, double eps, WantedAs x_dtype, WantedAs bias_dtype, WantedAs residual_dtype,
    WantedAs norm_weight_dtype, WantedAs norm_bias_dtype) {
  static const auto op = find_op<BiasDropoutAddNormBackward>("leanops::_bias_dropout_add_norm_backward");
  return op.call(grad_normed, grad_total, total, statistics, norm_weight, key, p, index_map, eps, x_dtype, bias_dtype,
                 residual_dtype, norm_weight_dtype, norm_bias_dtype);
}

std::tuple<at::Tensor, at::Tensor> bias_dropout_add_norm(const at::Tensor& x, const OptionalTensor& bias,
                                                         const OptionalTensor& residual, const at::Tensor& norm_weight,
                                                         const OptionalTensor& norm_bias, double p, bool training,
                                                         const BiasDropoutAddNormOptions& options) {
  static const auto op = find_op<decltype(public_norm)>("leanops::bias_dropout_add_norm");
  return op.call(x, if_defined(bias), if_defined(residual), norm_weight, if_defined(norm_bias), p, training,
                 options.norm(), options.eps(), options.out_dtype(), options.key(), options.generator(),
                 if_given(options.global_size()), if_given(options.global_offset()));
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_random(library,
                "bias_dropout_add_norm(Tensor x, Tensor? bias, Tensor? residual, Tensor norm_weight, "
                "Tensor? norm_bias=None, float p=0.0, bool training=True, *, str norm=\"layer\", "
                "float eps=1e-05, ScalarType? out_dtype=None, Tensor? key=None, "
                "Generator? generator=None, SymInt[]? global_size=None, SymInt[]? global_offset=None) "
                "-> (Tensor, Tensor)",
                TORCH_FN(public_norm));
  define_kernel(library,
                "_bias_dropout_add_norm(Tensor x, Tensor? bias, Tensor? residual, Tensor norm_weight, "
                "Tensor? norm_bias, Tensor? key, float p, SymInt[] index_map, bool centred, float eps, "
                "int out_dtype_id) -> (Tensor, Tensor, Tensor)",
                TORCH_FN(norm_kernel), TORCH_FN(plain::bias_dropout_add_norm));
  define_kernel(library,
                "_bias_dropout_add_norm_backward(Tensor grad_normed, Tensor? grad_total, Tensor total, "
                "Tensor statistics, Tensor norm_weight, Tensor? key, float p, SymInt[] index_map, float eps, "
                "ScalarType? x_dtype, ScalarType? bias_dtype, ScalarType? residual_dtype, "
                "ScalarType? norm_weight_dtype, ScalarType? norm_bias_dtype) -> Tensor[]",
                TORCH_FN(norm_backward_kernel), TORCH_FN(plain::bias_dropout_add_norm_backward));
}

}  // namespace leanops
