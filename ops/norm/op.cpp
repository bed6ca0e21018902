#include <leanops/norm.h>

#include <cmath>

#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/norm/args.h"

namespace leanops::ops::norm {
namespace {

void check_scale(const at::Tensor& x, const OptionalTensor& weight, double weight_offset) {
  const ReferenceOperand reference(Args::kOp, "x", x);
  LEANOPS_CHECK_VALUE(x.dim() > 0, Args::kOp, "x must have a dimension to norm along, but it is 0-dim");
  reference.check_runs_along("weight", weight, -1);
  LEANOPS_CHECK_VALUE(std::isfinite(weight_offset), Args::kOp, "weight_offset must be finite, but got ", weight_offset);
  LEANOPS_CHECK_VALUE(weight || weight_offset == 0, Args::kOp, "weight_offset is ", weight_offset,
                      ", but there is no weight to add it to");
}

at::Tensor public_op(const at::Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
                     std::string_view norm, double eps, double weight_offset, std::optional<at::ScalarType> out_dtype) {
  check_floating(Args::kOp, "x", x);
  const auto out_dtype_id = static_cast<int64_t>(out_dtype.value_or(x.scalar_type()));
  const Args args{x, weight, bias, is_centred(Args::kOp, norm), eps, weight_offset, out_dtype_id};
  args.check();
  return std::get<0>(call(args));
}

}  // namespace

void Args::check() const {
  check_scale(x, weight, weight_offset);
  ReferenceOperand(kOp, "x", x).check_runs_along("bias", bias, -1);
  checked_dtype(kOp, "out_dtype", out_dtype_id);
  check_eps(kOp, eps);
}

Args::Result Args::definition() const {
  const auto [normed, rstd_mean] = definition::normed(x.to(rstd_mean_dtype()), job());
  return {normed.to(out_dtype()), rstd_mean};
}

void BackwardArgs::check() const {
  check_scale(x, weight, weight_offset);
  ReferenceOperand(kOp, "x", x).check_shaped_alike("the gradient", grad);
  check_eps(kOp, eps);
  check_wanted(kOp, {x_dtype, weight_dtype, bias_dtype});
  check_rstd_mean(kOp, rstd_mean, "x", x, compute_dtype(grad, x, weight, x_dtype, weight_dtype, bias_dtype));
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_composite(library,
                   torch::schema("norm(Tensor x, Tensor? weight=None, Tensor? bias=None, *, str norm=\"layer\", "
                                 "float eps=1e-05, float weight_offset=0.0, ScalarType? out_dtype=None) -> Tensor"),
                   TORCH_FN(public_op));
  define_private<Args>(library);
  define_private<BackwardArgs>(library);
}

}  // namespace leanops::ops::norm

at::Tensor leanops::norm(const at::Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
                         const NormOptions& options) {
  static const auto op = find_op<decltype(ops::norm::public_op)>("leanops::norm");
  return op.call(x, if_defined(weight), if_defined(bias), options.norm(), options.eps(), options.weight_offset(),
                 options.out_dtype());
}
