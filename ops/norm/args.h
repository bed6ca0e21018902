#pragma once

#include "ops/norm/job.h"

namespace leanops::ops::norm {

struct Outputs {
  RowMajorOutput normed;
  at::Tensor rstd_mean;

  NormRows rows() const { return {normed.rows(), {}, rstd_mean, {}}; }
  std::tuple<at::Tensor, at::Tensor> result() const { return {normed.result(), rstd_mean}; }
};

struct Args {
  static constexpr const char* kOp = "norm";
  static constexpr const char* kSchema =
      "_norm(Tensor x, Tensor? weight, Tensor? bias, bool centred, float eps, float weight_offset, int out_dtype_id) "
      "-> (Tensor, Tensor)";
  using Result = std::tuple<at::Tensor, at::Tensor>;

  at::Tensor x;
  OptionalTensor weight, bias;
  bool centred;
  double eps, weight_offset;
  int64_t out_dtype_id;

  auto fields() { return std::tie(x, weight, bias, centred, eps, weight_offset, out_dtype_id); }
  void check() const;
  Outputs allocate() const {
    return {RowMajorOutput(at::empty_like(x, out_dtype())), empty_rstd_mean(x, centred, rstd_mean_dtype())};
  }
  bool is_empty() const { return x.numel() == 0; }
  Result definition() const;

  at::ScalarType out_dtype() const { return static_cast<at::ScalarType>(out_dtype_id); }
  at::ScalarType rstd_mean_dtype() const { return compute_dtype(x, weight, bias, std::optional(out_dtype())); }
  Norm job() const {
    return {{x, {}, {}, {}}, {or_undefined(weight), weight_offset}, or_undefined(bias), centred, eps};
  }
};

struct BackwardArgs {
  static constexpr const char* kOp = Args::kOp;
  static constexpr const char* kSchema =
      "_norm_backward(Tensor grad, Tensor x, Tensor rstd_mean, Tensor? weight, float eps, float weight_offset, "
      "ScalarType? x_dtype, ScalarType? weight_dtype, ScalarType? bias_dtype) -> Tensor[]";
  using Result = std::vector<at::Tensor>;

  at::Tensor grad, x, rstd_mean;
  OptionalTensor weight;
  double eps, weight_offset;
  GradDtype x_dtype, weight_dtype, bias_dtype;

  auto fields() { return std::tie(grad, x, rstd_mean, weight, eps, weight_offset, x_dtype, weight_dtype, bias_dtype); }
  void check() const;
  NormGradients allocate() const { return NormGradients::empty(x, dtypes()); }
  bool is_empty() const { return x.numel() == 0; }
  Result definition() const { return definition::norm_gradients(job(), eps, dtypes()).result(); }

  NormGradients::Dtypes dtypes() const { return {x_dtype, {}, {}, weight_dtype, bias_dtype}; }
  NormBackward job() const { return {grad, {}, {}, x, rstd_mean, {or_undefined(weight), weight_offset}, {}}; }
};

}  // namespace leanops::ops::norm
