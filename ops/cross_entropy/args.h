#pragma once

#include "ops/common/outputs.h"

namespace leanops::ops::cross_entropy {

enum Reduction : uint8_t { kNone, kMean, kSum };

struct Options {
  int64_t ignore_index, reduction;
  double label_smoothing;
};

/// Gives the loss, and the numbers of a math::LossStatistics.
struct Args {
  static constexpr const char* kOp = "cross_entropy";
  static constexpr const char* kSchema =
      "_cross_entropy(Tensor logits, Tensor target, int ignore_index, int reduction, float label_smoothing) "
      "-> (Tensor, Tensor)";
  using Result = std::tuple<at::Tensor, at::Tensor>;

  at::Tensor logits, target;
  Options options;

  auto fields() { return std::tie(logits, target, options.ignore_index, options.reduction, options.label_smoothing); }
  void check() const;
  Result allocate() const;
  bool is_empty() const { return target.numel() == 0; }
  Result definition() const;

  /// For a kernel: the logits as [outer, inner, classes] at most, with unbroken rows, and the target to match.
  Args as_rows() const;
};

/// Gives the logits' gradient, which is row-major.
struct BackwardArgs {
  static constexpr const char* kOp = Args::kOp;
  static constexpr const char* kSchema =
      "_cross_entropy_backward(Tensor grad, Tensor logits, Tensor target, Tensor statistics, int ignore_index, "
      "int reduction, float label_smoothing) -> Tensor";
  using Result = at::Tensor;

  at::Tensor grad;
  Args forward;
  at::Tensor statistics;

  auto fields() {
    Options& options = forward.options;
    return std::tie(grad, forward.logits, forward.target, statistics, options.ignore_index, options.reduction,
                    options.label_smoothing);
  }
  void check() const;
  at::Tensor allocate() const { return at::empty_symint(forward.logits.sym_sizes(), forward.logits.options()); }
  bool is_empty() const { return forward.is_empty(); }
  Result definition() const;

  /// The same, with `grad` to match the target, and contiguous statistics.
  BackwardArgs as_rows() const;
};

/// The gradient, with its rows `pitch` apart. It runs below the dispatcher, so every tensor `is_plain`.
at::Tensor gradient_with_gaps(const BackwardArgs& args, int64_t pitch);

/// From one row of a gradient to the next.
inline int64_t pitch_of(const at::Tensor& grad_logits) {
  return grad_logits.dim() > 1 ? grad_logits.stride(-2) : 0;
}

/// Only a build with CUDA defines the second.
void backward_on_cpu(const BackwardArgs& args, const at::Tensor& grad_logits);
void backward_on_cuda(const BackwardArgs& args, const at::Tensor& grad_logits);

}  // namespace leanops::ops::cross_entropy
