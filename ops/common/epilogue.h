#pragma once

// residual + dropout(activation(x + bias)): one kernel on each device, which several ops run with stages switched off.
// Each job here has a `cpu::run(job, outputs)` and a `cuda::run(job, outputs)`. Outputs are dense, in any order of
// dimensions, and never empty. Inputs have any strides.

#include <string_view>

#include "ops/common/mask.h"
#include "ops/common/outputs.h"
#include "ops/math/epilogue.h"

namespace leanops {

using math::Activation;

/// Writes y, which may be x itself. An undefined tensor, or a mask without a key, skips its stage.
struct Epilogue {
  at::Tensor x, bias, residual;
  Mask mask;
  Activation activation = Activation::kNone;
  int64_t dim = -1;  // of the bias

  math::Stages stages() const { return {bias.defined(), activation, mask.drops(), residual.defined()}; }
};

/// Writes EpilogueGradients, for a bias along the last dimension. It reads x and the bias only for an activation.
struct EpilogueBackward {
  at::Tensor grad;
  Epilogue forward;
};

/// An undefined gradient is not wanted.
struct EpilogueGradients {
  at::Tensor x, bias;

  std::vector<at::Tensor> result() const { return only_defined({x, bias}); }
};

/// Writes the sum of `grad` over every dimension but `dim`.
struct BiasGradient {
  at::Tensor grad;
  int64_t dim;
};

/// One pass can sum only the columns of memory. If the bias runs across them, this has `run(job, outputs)` make a
/// second pass, over values that are not yet rounded, and returns true.
template <class Run>
bool ran_in_two_passes(const EpilogueBackward& job, const EpilogueGradients& out, const Run& run) {
  if (!out.x.defined() || !out.bias.defined() || out.x.size(-1) <= 1 || out.x.stride(-1) == 1) return false;
  const at::ScalarType dtype = compute_dtype(job.grad, out.x, out.bias);
  const at::Tensor unrounded = dtype == out.x.scalar_type() ? out.x : at::empty_like(out.x, dtype);
  run(job, EpilogueGradients{unrounded, {}});
  run(BiasGradient{unrounded, unrounded.dim() - 1}, out.bias);
  out.x.copy_(unrounded);
  return true;
}

Activation checked_activation(const char* op, std::string_view name);

/// Decodes an activation from the number by which a private op takes it.
Activation checked_activation(const char* op, int64_t id);

// The same stages in differentiable ATen calls.
namespace definition {

at::Tensor dropped(const at::Tensor& x, const Mask& mask);
at::Tensor activated(Activation activation, const at::Tensor& z);
at::Tensor activation_gradient(Activation activation, const at::Tensor& z, const at::Tensor& grad);

}  // namespace definition
}  // namespace leanops
