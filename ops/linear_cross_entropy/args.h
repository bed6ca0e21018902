#pragma once

#include <array>

#include "ops/cross_entropy/args.h"

namespace leanops::ops::linear_cross_entropy {

/// Gives the loss. x, the weight and the bias have one dtype.
struct Args {
  static constexpr const char* kOp = "linear_cross_entropy";
  static constexpr const char* kSchema =
      "_linear_cross_entropy(Tensor x, Tensor weight, Tensor target, Tensor? bias, Tensor? counted_rows, "
      "int ignore_index, int reduction, float label_smoothing, float scale, float softcap) -> Tensor";
  using Result = at::Tensor;

  at::Tensor x, weight, target;
  OptionalTensor bias;
  /// The flat index of each target that is not ignored. Without it, a GPU multiplies every row.
  OptionalTensor counted_rows;
  cross_entropy::Options options;

  auto fields() { return std::tuple_cat(std::tie(x, weight, target, bias, counted_rows), options.fields()); }
  void check() const;
  at::Tensor allocate() const { return at::empty_symint(options.loss_size(target), wide()); }
  Result definition() const;

  at::TensorOptions wide() const { return x.options().dtype(compute_dtype(x)); }
  Args with_counted_rows() const;
};

struct Needed {
  bool x, weight, bias;
  bool wide_weight = false;  // The weight's gradient stays in the compute type.
};

/// A gradient is row-major, and is undefined if it is not needed.
struct Outputs {
  at::Tensor loss, x, weight, bias;

  std::vector<at::Tensor> result() const { return only_defined({loss, x, weight, bias}); }
};

/// Gives the loss, and then each needed gradient. The logits are made once for all of them.
struct GradientArgs {
  static constexpr const char* kOp = Args::kOp;
  static constexpr const char* kSchema =
      "_linear_cross_entropy_with_gradients(Tensor grad, Tensor x, Tensor weight, Tensor target, Tensor? bias, "
      "Tensor? counted_rows, int ignore_index, int reduction, float label_smoothing, float scale, float softcap, "
      "bool for_x, bool for_weight, bool for_bias, bool wide_weight) -> Tensor[]";
  using Result = std::vector<at::Tensor>;

  at::Tensor grad;
  Args forward;
  Needed needed;

  auto fields() {
    return std::tuple_cat(std::tie(grad), forward.fields(),
                          std::tie(needed.x, needed.weight, needed.bias, needed.wide_weight));
  }
  void check() const;
  Outputs allocate() const;
  Result definition() const;

  /// Calls the op through the dispatcher.
  Outputs outputs() const;
};

/// The loss of a call that needs a gradient.
struct TrainingArgs : Args {
  /// The loss; then, unless backward must make them, the gradients of x, weight and bias for the sum of the rows'
  /// losses.
  using Result = std::array<at::Tensor, 4>;

  Result run() const;
};

/// Each slice reads and writes the float32 sum of the weight's gradient, which a shorter GEMM would not hide.
inline int64_t rows_in_a_slice(at::Device device) {
  return device.is_cpu() ? 512 : 2048;
}

/// The kernels of every device. They allocate their own outputs, so that a slice and a sum can be freed first.
at::Tensor loss_in_slices(const Args& args);
GradientArgs::Result gradients_in_slices(const GradientArgs& args);

/// A gradient times a 0-dim upstream gradient in its compute type. Zeros stay, as an ignored row's do beside an inf.
at::Tensor rescaled(const at::Tensor& gradient, const at::Tensor& upstream, at::ScalarType dtype);

/// The same into `out`, which may be the gradient itself. Both are contiguous. Only a build with CUDA defines its own.
void rescale_on_cpu(const at::Tensor& gradient, const at::Tensor& upstream, at::Tensor& out);
void rescale_on_cuda(const at::Tensor& gradient, const at::Tensor& upstream, at::Tensor& out);

}  // namespace leanops::ops::linear_cross_entropy
