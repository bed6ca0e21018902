#pragma once

// What a device's one kernel is given, in either direction.

#include "ops/common/layout.h"
#include "ops/common/mask.h"
#include "ops/common/outputs.h"
#include "ops/math/activation.h"

namespace leanops::ops::gated {

/// The tensors have one shape and any strides. `grad` is undefined going forward.
struct Job {
  at::Tensor grad, gate, up;
  Mask mask;
  math::Activation activation;
};

/// The result, or the gradients of gate and up, of which one may be undefined.
struct Targets {
  at::Tensor first, second;
  /// If so they are the halves of a row-major tensor. Otherwise they are dense, in one order of dimensions.
  bool are_halves = false;

  MemoryOrder order() const { return MemoryOrder(first.defined() ? first : second); }
};

}  // namespace leanops::ops::gated
