#pragma once

// What a device must provide. The ops check arguments and allocate outputs; a Backend only fills them in.

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <optional>

#include "ops/mask.h"
#include "ops/math/epilogue.h"

namespace leanops {

using math::Activation;

/// residual + dropout(activation(x + bias)). An undefined tensor, or a mask without a key, skips its stage.
struct Epilogue {
  at::Tensor x, bias, residual;
  Mask mask;
  Activation activation = Activation::kNone;
  int64_t dim = -1;  // of the bias

  math::Stages stages() const { return {bias.defined(), activation, mask.drops(), residual.defined()}; }
};

/// A norm over the last dimension. All of its tensors, and those passed with it, are contiguous.
struct Norm {
  at::Tensor total, weight, bias;
  at::Tensor statistics;  // [1 or 2, rows]: 1 / standard deviation, then the mean if the norm is centred
  double eps = 0;

  bool centred() const { return statistics.size(0) == 2; }
};

/// An undefined gradient is not wanted.
struct NormGradients {
  at::Tensor x, residual, bias, norm_weight, norm_bias;
};

/// Outputs are dense, in any order of dimensions, and never empty. Inputs have any strides.
class Backend {
 public:
  virtual ~Backend() = default;

  /// `kept` is contiguous, and has one leading dimension for the rows of the key, which is [n, 2] and contiguous.
  virtual void mask(const at::Tensor& kept, const Mask& mask) const = 0;

  /// y may be x itself.
  virtual void epilogue(const at::Tensor& y, const Epilogue& epilogue) const = 0;

  /// Either gradient may be undefined. With `grad_bias`, the bias runs along the innermost dimension of `grad_x`.
  virtual void epilogue_backward(const at::Tensor& grad_x, const at::Tensor& grad_bias, const at::Tensor& grad,
                                 const Epilogue& epilogue) const = 0;

  /// Sums `grad` over every dimension but `dim`.
  virtual void bias_gradient(const at::Tensor& sums, const at::Tensor& grad, int64_t dim) const = 0;

  /// Also writes the norm's `total` and `statistics`.
  virtual void norm(const at::Tensor& normed, const Epilogue& epilogue, const Norm& norm) const = 0;

  /// `grad_total` may be undefined.
  virtual void norm_backward(const NormGradients& gradients, const at::Tensor& grad_normed,
                             const at::Tensor& grad_total, const Mask& mask, const Norm& norm) const = 0;

  virtual void cublas_bias_add(const at::Tensor& y, const Epilogue& bias_add) const { epilogue(y, bias_add); }
  virtual void cublas_bias_gradient(const at::Tensor& sums, const at::Tensor& grad, int64_t dim) const {
    bias_gradient(sums, grad, dim);
  }

  /// Whether the device's current stream is recording a graph.
  virtual bool is_capturing(at::Device /*device*/) const { return false; }

  /// The key that `new_key` would draw on the device, if the host can work it out without a kernel launch.
  virtual std::optional<math::Key> draw_on_host(at::Device /*device*/,
                                                const std::optional<at::Generator>& /*generator*/) const {
    return std::nullopt;
  }
};

/// Makes a Backend known while the library loads.
struct BackendRegistration {
  BackendRegistration(at::DeviceType type, const Backend& backend);
};

/// Null if this build has none for the device.
const Backend* backend_of(at::Device device);

/// Null if there is nothing to compute: the tensor is empty, or only a shape.
const Backend* backend_for(const at::Tensor& tensor);

/// float64 if any of the defined tensors is, else float32.
template <class... Tensors>
at::ScalarType compute_dtype(const Tensors&... tensors) {
  return ((tensors.defined() && tensors.scalar_type() == at::kDouble) || ...) ? at::kDouble : at::kFloat;
}

}  // namespace leanops
