#pragma once

// A GEMM and what follows it, as one autograd node. Unlike the other ops these have no private op: a call that is
// traced, transformed or distributed runs as its definition, where torch's tools see a GEMM that they know.

#include <array>

#include "ops/bias_dropout_add_norm/args.h"
#include "ops/linear/gemm.h"

namespace leanops::ops::linear {

/// residual + dropout(activation(x @ weight^T + bias)).
struct Args {
  /// The result; then, where backward keeps them, the GEMM's output and the `Copies`, which second derivatives go
  /// through.
  using Result = std::array<at::Tensor, 4>;

  Gemm gemm;
  Tensors biases;  // one for each weight, undefined where it has none
  OptionalTensor residual;
  Activation activation = Activation::kNone;
  Mask mask;

  auto fields() { return std::tie(gemm.x, gemm.weights, biases, residual); }
  void check() const;
  Result run() const;
  at::Tensor definition() const;

  bool is_relu() const { return activation == math::Activations::position_of(math::Relu{}); }
  bool gemm_adds_bias() const;
  /// ReLU's slope can be read from its output, which the next GEMM saves anyway.
  bool keeps_output() const { return is_relu() && !mask.drops() && !residual; }
};

/// norm(total), for total = residual + dropout(x @ weight^T + bias).
struct ThenNormArgs {
  /// normed, total, the downcast copy of normed, the `Copies`, and the norm's rstd and mean.
  using Result = std::array<at::Tensor, 6>;

  Gemm gemm;
  bias_dropout_add_norm::Args norm;  // but for its x
  bool wants_copy;

  auto fields() {
    return std::tie(gemm.x, gemm.weights, norm.total.bias, norm.total.residual, norm.norm_weight, norm.norm_bias);
  }
  Result run() const;
};

struct Normed {
  at::Tensor normed, total;
  at::Tensor for_gemms;  // normed, perhaps in the GEMM's dtype
};

/// Each takes checked arguments.
at::Tensor apply(const Args& args);
Normed apply(const ThenNormArgs& args);

/// How far apart the rows of the tensor's gradient should be. That is more than its width only for a result of `linear`
/// with a wide, odd width, or a view of one: that node then need not copy its gradient.
int64_t pitch_for_gradient_of(const at::Tensor& result);

/// Whether the running node's first gradient goes to such a node, and to no user, who might `view` it.
bool gets_next_gradient_unseen();

/// `run`, as one node if a gradient is needed. These four are in autograd/linear.cpp.
Args::Result as_one_node(const Args& args);
ThenNormArgs::Result as_one_node(const ThenNormArgs& args);

}  // namespace leanops::ops::linear
