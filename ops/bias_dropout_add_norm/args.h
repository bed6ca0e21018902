#pragma once

#include "ops/bias_dropout_add/args.h"

namespace leanops::ops::bias_dropout_add_norm {

/// The kernels write whole rows in order, so an output in another format is copied from a contiguous stand-in.
class RowMajorOutput {
 public:
  explicit RowMajorOutput(const at::Tensor& output)
      : output_(output),
        rows_(output.is_meta() || output.is_contiguous() ? output : at::empty(output.sizes(), output.options())) {}

  const at::Tensor& rows() const { return rows_; }
  at::Tensor result() const { return rows_.is_same(output_) ? output_ : output_.copy_(rows_); }

 private:
  at::Tensor output_, rows_;
};

struct Outputs {
  RowMajorOutput normed, total;
  at::Tensor statistics;  // [1 or 2, rows]: 1 / standard deviation, then the mean if the norm is centred

  std::tuple<at::Tensor, at::Tensor, at::Tensor> result() const {
    return {normed.result(), total.result(), statistics};
  }
};

struct Args {
  static constexpr const char* kOp = "bias_dropout_add_norm";
  static constexpr const char* kSchema =
      "_bias_dropout_add_norm(Tensor x, Tensor? bias, Tensor? residual, Tensor norm_weight, Tensor? norm_bias, "
      "Tensor? key, float p, SymInt[] index_map, bool centred, float eps, int out_dtype_id) "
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
                    total.mask.index_map, centred, eps, out_dtype_id);
  }
  void check() const;
  Outputs allocate() const;
  bool is_empty() const { return total.is_empty(); }
  Result definition() const;

  at::ScalarType out_dtype() const { return static_cast<at::ScalarType>(out_dtype_id); }
  at::ScalarType statistics_dtype() const {
    return compute_dtype(total.x, total.bias, total.residual, norm_weight, norm_bias, WantedAs(out_dtype()));
  }
};

/// An undefined gradient is not wanted.
struct Gradients {
  at::Tensor x, bias, residual, norm_weight, norm_bias;

  std::vector<at::Tensor> result() const { return only_defined({x, bias, residual, norm_weight, norm_bias}); }
};

struct BackwardArgs {
  static constexpr const char* kOp = Args::kOp;
  static constexpr const char* kSchema =
      "_bias_dropout_add_norm_backward(Tensor grad_normed, Tensor? grad_total, Tensor total, Tensor statistics, "
      "Tensor norm_weight, Tensor? key, float p, SymInt[] index_map, float eps, ScalarType? x_dtype, "
      "ScalarType? bias_dtype, ScalarType? residual_dtype, ScalarType? norm_weight_dtype, "
      "ScalarType? norm_bias_dtype) -> Tensor[]";
  using Result = std::vector<at::Tensor>;

  at::Tensor grad_normed;
  OptionalTensor grad_total;
  at::Tensor total, statistics, norm_weight;
  Mask mask;
  double eps;
  WantedAs x_dtype, bias_dtype, residual_dtype, norm_weight_dtype, norm_bias_dtype;

  auto fields() {
    return std::tie(grad_normed, grad_total, total, statistics, norm_weight, mask.key, mask.p, mask.index_map, eps,
                    x_dtype, bias_dtype, residual_dtype, norm_weight_dtype, norm_bias_dtype);
  }
  void check() const;
  Gradients allocate() const;
  bool is_empty() const { return total.numel() == 0; }
  Result definition() const;

  bool centred() const { return statistics.sym_size(0) == 2; }
};

}  // namespace leanops::ops::bias_dropout_add_norm
