#pragma once

#include "ops/common/epilogue.h"

namespace leanops::ops::bias_dropout_add {

struct Args {
  static constexpr const char* kOp = "bias_dropout_add";
  static constexpr const char* kSchema =
      "_bias_dropout_add(Tensor x, Tensor? bias, Tensor? residual, Tensor? key, float p, SymInt[] index_map, "
      "int activation, Tensor? mask_rows=None) -> Tensor";
  using Result = at::Tensor;

  at::Tensor x;
  OptionalTensor bias, residual;
  Mask mask;
  int64_t activation;

  auto fields() { return std::tie(x, bias, residual, mask.key, mask.p, mask.index_map, activation, mask.rows); }
  void check(const char* op = kOp) const;
  at::Tensor allocate() const { return at::empty_like(x, dtype()); }
  bool is_empty() const { return x.numel() == 0; }
  Result definition() const;

  at::ScalarType dtype() const { return (residual ? *residual : x).scalar_type(); }
  Epilogue job() const {
    return {x, or_undefined(bias), or_undefined(residual), mask, static_cast<Activation>(activation)};
  }
};

/// Gives the gradients of x and the bias. It needs their values only if there is an activation.
struct BackwardArgs {
  static constexpr const char* kOp = Args::kOp;
  static constexpr const char* kSchema =
      "_bias_dropout_add_backward(Tensor grad, Tensor? x, Tensor? bias, Tensor? key, float p, SymInt[] index_map, "
      "int activation, ScalarType? x_dtype, ScalarType? bias_dtype, Tensor? mask_rows=None) -> Tensor[]";
  using Result = std::vector<at::Tensor>;

  at::Tensor grad;
  OptionalTensor x, bias;
  Mask mask;
  int64_t activation;
  GradDtype x_dtype, bias_dtype;

  auto fields() {
    return std::tie(grad, x, bias, mask.key, mask.p, mask.index_map, activation, x_dtype, bias_dtype, mask.rows);
  }
  void check() const;
  EpilogueGradients allocate() const {
    return {gradient_like(x ? *x : grad, x_dtype), sums_along(grad, -1, bias_dtype)};
  }
  bool is_empty() const { return grad.numel() == 0 || (!x_dtype && !bias_dtype); }
  Result definition() const;

  EpilogueBackward job() const {
    return {grad, {or_undefined(x), or_undefined(bias), {}, mask, static_cast<Activation>(activation)}};
  }
};

/// Returns the gradients of x and the bias, undefined where they are not wanted, by whichever op does least work.
std::vector<at::Tensor> gradients(const BackwardArgs& args);

}  // namespace leanops::ops::bias_dropout_add
