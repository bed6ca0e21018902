#pragma once

#include "ops/bias_dropout_add/args.h"
#include "ops/norm/job.h"

namespace leanops::ops::bias_dropout_add_norm {

struct Outputs {
  RowMajorOutput normed, total;
  at::Tensor rstd_mean;

  NormRows rows() const { return {normed.rows(), total.rows(), rstd_mean, {}}; }
  std::tuple<at::Tensor, at::Tensor, at::Tensor> result() const { return {normed.result(), total.result(), rstd_mean}; }
};

struct Args {
  static constexpr const char* kOp = "bias_dropout_add_norm";
  static constexpr const char* kSchema =
      "_bias_dropout_add_norm(Tensor x, Tensor? bias, Tensor? residual, Tensor norm_weight, Tensor? norm_bias, "
      "Tensor? key, float p, SymInt[] index_map, bool centred, float eps, int out_dtype_id, Tensor? mask_rows=None) "
      "-> (Tensor, Tensor, Tensor)";
  using Result = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

  bias_dropout_add::Args total;  // with no activation
  at::Tensor norm_weight;
  OptionalTensor norm_bias;
  bool centred;
  double eps;
  int64_t out_dtype_id;

  auto fields() {
    return std::tie(total.x, total.bias, total.residual, norm_weight, norm_bias, total.mask.key, total.mask.p,
                    total.mask.index_map, centred, eps, out_dtype_id, total.mask.rows);
  }
  void check() const;
  Outputs allocate() const;
  bool is_empty() const { return total.is_empty(); }
  Result definition() const;

  at::ScalarType out_dtype() const { return static_cast<at::ScalarType>(out_dtype_id); }
  at::ScalarType rstd_mean_dtype() const {
    return compute_dtype(total.x, total.bias, total.residual, norm_weight, norm_bias, std::optional(out_dtype()));
  }
  Norm job() const { return {total.job(), {norm_weight}, or_undefined(norm_bias), centred, eps}; }
};

struct OutputsWithCopy : Outputs {
  at::Tensor copy;

  NormRows rows() const { return {normed.rows(), total.rows(), rstd_mean, copy}; }
  auto result() const { return std::tuple_cat(Outputs::result(), std::tuple(copy)); }
};

/// This form of the op also writes `normed` in 16 bits, for the next GEMM. It has no derivative: only a plan calls it.
struct WithCopyArgs : Args {
  static constexpr const char* kSchema =
      "_bias_dropout_add_norm_with_copy(Tensor x, Tensor? bias, Tensor? residual, Tensor norm_weight, "
      "Tensor? norm_bias, Tensor? key, float p, SymInt[] index_map, bool centred, float eps, int out_dtype_id, "
      "Tensor? mask_rows, int copy_dtype_id) -> (Tensor, Tensor, Tensor, Tensor)";
  using Result = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

  int64_t copy_dtype_id;

  auto fields() { return std::tuple_cat(Args::fields(), std::tie(copy_dtype_id)); }
  void check() const;
  OutputsWithCopy allocate() const;
  Result definition() const;

  at::ScalarType copy_dtype() const { return static_cast<at::ScalarType>(copy_dtype_id); }
  bool can_copy() const { return out_dtype() == at::kFloat && c10::isReducedFloatingType(copy_dtype()); }
};

struct BackwardArgs {
  static constexpr const char* kOp = Args::kOp;
  static constexpr const char* kSchema =
      "_bias_dropout_add_norm_backward(Tensor grad_normed, Tensor? grad_total, Tensor total, Tensor rstd_mean, "
      "Tensor norm_weight, Tensor? key, float p, SymInt[] index_map, float eps, ScalarType? x_dtype, "
      "ScalarType? bias_dtype, ScalarType? residual_dtype, ScalarType? norm_weight_dtype, "
      "ScalarType? norm_bias_dtype, Tensor? grad_copy=None, Tensor? mask_rows=None) -> Tensor[]";
  using Result = std::vector<at::Tensor>;

  at::Tensor grad_normed;
  OptionalTensor grad_total;
  at::Tensor total, rstd_mean, norm_weight;
  Mask mask;
  double eps;
  GradDtype x_dtype, bias_dtype, residual_dtype, norm_weight_dtype, norm_bias_dtype;
  OptionalTensor grad_copy;

  auto fields() {
    return std::tie(grad_normed, grad_total, total, rstd_mean, norm_weight, mask.key, mask.p, mask.index_map, eps,
                    x_dtype, bias_dtype, residual_dtype, norm_weight_dtype, norm_bias_dtype, grad_copy, mask.rows);
  }
  void check() const;
  NormGradients allocate() const { return NormGradients::empty(total, dtypes()); }
  bool is_empty() const { return total.numel() == 0; }
  Result definition() const { return definition::norm_gradients(job(), eps, dtypes()).result(); }

  NormGradients::Dtypes dtypes() const {
    return {x_dtype, bias_dtype, residual_dtype, norm_weight_dtype, norm_bias_dtype};
  }
  NormBackward job() const {
    return {grad_normed, or_undefined(grad_copy), or_undefined(grad_total), total, rstd_mean, {norm_weight}, mask};
  }

  /// Fills in only what forward leaves for backward.
  static BackwardArgs after(const Args& args, const at::Tensor& total, const at::Tensor& rstd_mean) {
    return {{}, {}, total, rstd_mean, args.norm_weight, args.total.mask, args.eps, {}, {}, {}, {}, {}, {}};
  }
};

/// A gradient for each of the op's five operands, undefined unless it is `wanted`, from those of its results. Any of
/// those may be undefined too.
std::vector<at::Tensor> gradients(BackwardArgs saved, const at::Tensor& grad_normed, const at::Tensor& grad_total,
                                  const at::Tensor& grad_copy, c10::ArrayRef<GradDtype> wanted);

}  // namespace leanops::ops::bias_dropout_add_norm
