#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/linear/args.h"

namespace leanops::ops::linear {
namespace {

/// For converted models. It gives the fields of `Normed`.
std::tuple<at::Tensor, at::Tensor, at::Tensor> then_norm(const at::Tensor& x, const at::Tensor& weight,
                                                         const OptionalTensor& bias, const OptionalTensor& residual,
                                                         const at::Tensor& norm_weight, const OptionalTensor& norm_bias,
                                                         bool centred, double eps, at::ScalarType out_dtype,
                                                         bool wants_copy, double p, const OptionalTensor& key,
                                                         at::OptionalSymIntArrayRef global_size,
                                                         at::OptionalSymIntArrayRef global_offset) {
  const Gemm gemm{x, {weight}};
  Args{gemm, {or_undefined(bias)}, residual, Activation::kNone, {}}.check();
  const ReferenceOperand reference(kOp, "weight", weight);
  reference.check_runs_along("norm_weight", norm_weight, 0);
  reference.check_runs_along("norm_bias", norm_bias, 0);
  check_eps(kOp, eps);
  const int64_t dtype_id = static_cast<int64_t>(out_dtype);
  checked_dtype(kOp, "out_dtype", dtype_id);
  ThenNormArgs args{gemm, {}, wants_copy};
  args.norm = {{{}, bias, residual, {}, 0}, norm_weight, norm_bias, centred, eps, dtype_id};
  args.norm.total.mask =
      mask_for(kOp, x, gemm.shape(), p, /*training=*/true, key, std::nullopt, {{}, global_size, global_offset});
  auto [normed, total, for_gemms] = apply(args);
  return {std::move(normed), std::move(total), std::move(for_gemms)};
}

}  // namespace

ThenNormArgs::Result ThenNormArgs::run() const {
  Copies copies;
  bias_dropout_add_norm::WithCopyArgs args{norm, static_cast<int64_t>(gemm.dtype())};
  args.total.x = gemm.run({}, copies);
  at::Tensor normed, total, rstd_mean, copy;
  if (wants_copy && args.can_copy()) {
    std::tie(normed, total, rstd_mean, copy) = call(args);
  } else {
    std::tie(normed, total, rstd_mean) = call<bias_dropout_add_norm::Args>(args);
  }
  return {normed, total, copy, copies.x, copies.weight, rstd_mean};
}

Normed apply(const ThenNormArgs& args) {
  if (all_are_direct(args)) {
    const auto [normed, total, copy, x, weight, rstd_mean] = as_one_node(args);
    return {normed, total, copy.defined() ? copy : normed};
  }
  bias_dropout_add_norm::Args norm = args.norm;
  norm.total.x = args.gemm.definition(std::nullopt);
  const auto [normed, total, rstd_mean] = call(norm);
  return {normed, total, normed};
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_random(library,
                "_linear_then_norm(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, Tensor norm_weight, "
                "Tensor? norm_bias, bool centred, float eps, ScalarType out_dtype, bool wants_copy, float p=0.0, "
                "Tensor? key=None, SymInt[]? global_size=None, SymInt[]? global_offset=None) "
                "-> (Tensor, Tensor, Tensor)",
                TORCH_FN(then_norm));
}

}  // namespace leanops::ops::linear
