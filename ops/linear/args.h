#pragma once

// A GEMM and what follows it, as one autograd node. Unlike most ops it has no private op: a call that is
// traced, transformed or distributed runs as its definition, where torch's tools see a GEMM that they know.

#include <array>

#include "ops/bias_dropout_add/args.h"
#include "ops/gemm/gemm.h"

namespace leanops::ops::linear {

using gemm::Gemm;
using gemm::kOp;

/// residual + dropout(activation(x @ weight^T + bias)).
struct Args {
  /// The result; then, where backward keeps them, the activation's input and the `Copies`, which second derivatives go
  /// through.
  using Result = std::array<at::Tensor, 4>;

  Gemm gemm;
  Tensors biases;  // one for each weight, undefined where it has none
  OptionalTensor residual;
  Activation activation = Activation::kNone;
  Mask mask;
  bool may_save_bias = true;  // A converted model's may be edited before backward, as the stock model's may.

  auto fields() { return std::tie(gemm.x, gemm.weights, biases, residual); }
  void check() const;
  Result run() const;
  at::Tensor definition() const;

  bool is_relu() const { return activation == math::Activations::position_of(math::Relu{}); }
  bool gemm_adds_bias() const;
  /// ReLU's slope can be read from its output, which the next GEMM saves anyway.
  bool keeps_output() const { return is_relu() && !mask.drops() && !residual; }
};

}  // namespace leanops::ops::linear
