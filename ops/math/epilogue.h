#pragma once

// residual + dropout(activation(x + bias)) and its gradient: dropout, bias_add and the fused ops are all cases of it.

#include "ops/math/activation.h"

namespace leanops::math {

/// The stages that a call has. A missing one is skipped, as adding zero would turn -0 into +0.
struct Stages {
  bool bias;
  Activation activation;
  bool dropout;
  bool residual;
};

/// `factor` is 1 / (1 - p) where kept and 0 where dropped.
template <class M, class V>
LEANOPS_INLINE V epilogue(Stages stages, V x, const V& bias, const V& factor, const V& residual) {
  if (stages.bias) x = x + bias;
  x = activate<M>(stages.activation, x);
  // Multiply rather than select: a dropped inf must stay non-finite, or loss scaling misses the overflow.
  if (stages.dropout) x = x * factor;
  if (stages.residual) x = x + residual;
  return x;
}

/// The gradient of x, which is also each element's share of the bias gradient.
template <class M, class V>
LEANOPS_INLINE V epilogue_gradient(Stages stages, V grad, const V& bias, const V& factor, V x) {
  if (stages.dropout) grad = grad * factor;
  if (stages.activation == Activation::kNone) return grad;
  if (stages.bias) x = x + bias;
  return activation_gradient<M>(stages.activation, x, grad);
}

enum class Direction : uint8_t { kForward, kBackward };

/// Lets one loop run in both directions: (first, second) is (x, residual) forward and (grad, x) backward.
template <Direction kDirection, class M, class V>
LEANOPS_INLINE V epilogue_toward(Stages stages, const V& first, const V& bias, const V& factor, const V& second) {
  if constexpr (kDirection == Direction::kForward) {
    return epilogue<M>(stages, first, bias, factor, second);
  } else {
    return epilogue_gradient<M>(stages, first, bias, factor, second);
  }
}

}  // namespace leanops::math
