#pragma once

#include "ops/common/epilogue.h"

namespace leanops::ops::bias_add {

struct Args {
  static constexpr const char* kOp = "bias_add";
  static constexpr const char* kSchema = "_bias_add(Tensor x, Tensor bias, int dim, bool cublas) -> Tensor";
  using Result = at::Tensor;

  at::Tensor x, bias;
  int64_t dim;  // not negative
  bool cublas;

  auto fields() { return std::tie(x, bias, dim, cublas); }
  void check() const;
  at::Tensor allocate() const { return at::empty_like(x); }
  bool is_empty() const { return x.numel() == 0; }
  Result definition() const;

  Epilogue job() const { return {x, bias, {}, {}, Activation::kNone, dim}; }
};

/// Gives the gradient of the bias.
struct BackwardArgs {
  static constexpr const char* kOp = Args::kOp;
  static constexpr const char* kSchema =
      "_bias_add_backward(Tensor grad, int dim, ScalarType bias_dtype, bool cublas) -> Tensor";
  using Result = at::Tensor;

  at::Tensor grad;
  int64_t dim;
  at::ScalarType bias_dtype;
  bool cublas;

  auto fields() { return std::tie(grad, dim, bias_dtype, cublas); }
  void check() const;
  at::Tensor allocate() const { return sums_along(grad, dim, bias_dtype); }
  bool is_empty() const { return grad.numel() == 0; }
  Result definition() const { return summed_along(grad, dim, bias_dtype); }

  BiasGradient job() const { return {grad, dim}; }
};

}  // namespace leanops::ops::bias_add
