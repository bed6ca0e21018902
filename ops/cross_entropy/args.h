#pragma once

#include <array>

#include "ops/common/outputs.h"

namespace leanops::ops::cross_entropy {

enum Reduction : uint8_t { kNone, kMean, kSum };

struct Options {
  int64_t ignore_index, reduction;
  double label_smoothing;
};

/// Where forward writes. `copy` is undefined, or gets the logits, with zeros in ignored rows.
struct Outputs {
  at::Tensor loss, softmax_stats, copy;

  std::tuple<at::Tensor, at::Tensor> result() const { return {loss, softmax_stats}; }
};

/// Gives the loss, and the numbers of a math::SoftmaxStats.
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
  Outputs allocate() const;
  bool is_empty() const { return target.numel() == 0; }
  Result definition() const;

  /// For a kernel: the logits as [outer, inner, classes] at most, with unbroken rows, and the target to match.
  Args as_rows() const;

  /// Whether a kernel may be called directly: the call is not empty, and nothing looks on or stands for its tensors.
  bool bypasses_dispatcher() const;
};

/// The loss of a call that needs a gradient.
struct CopyingArgs : Args {
  /// The loss; a copy of the logits, which second derivatives go through; the softmax stats. A traced call makes no
  /// copy, since the compiler decides what to save.
  using Result = std::array<at::Tensor, 3>;

  Result run() const;
};

/// Gives the logits' gradient, which is row-major.
struct BackwardArgs {
  static constexpr const char* kOp = Args::kOp;
  static constexpr const char* kSchema =
      "_cross_entropy_backward(Tensor grad, Tensor logits, Tensor target, Tensor softmax_stats, int ignore_index, "
      "int reduction, float label_smoothing) -> Tensor";
  using Result = at::Tensor;

  at::Tensor grad;
  Args forward;
  at::Tensor softmax_stats;

  auto fields() {
    Options& options = forward.options;
    return std::tie(grad, forward.logits, forward.target, softmax_stats, options.ignore_index, options.reduction,
                    options.label_smoothing);
  }
  void check() const;
  at::Tensor allocate() const { return at::empty_symint(forward.logits.sym_sizes(), forward.logits.options()); }
  bool is_empty() const { return forward.is_empty(); }
  Result definition() const;

  /// Returns these arguments as rows, with `grad` to match the target, and contiguous softmax stats.
  BackwardArgs as_rows() const;
};

/// Runs below the dispatcher. `out` is contiguous, and may be the logits themselves.
void write_gradient(const BackwardArgs& args, const at::Tensor& out);

/// Only a build with CUDA defines those for it.
void forward_on_cpu(const Args& args, const Outputs& out);
void forward_on_cuda(const Args& args, const Outputs& out);
void backward_on_cpu(const BackwardArgs& args, const at::Tensor& grad_logits);
void backward_on_cuda(const BackwardArgs& args, const at::Tensor& grad_logits);

}  // namespace leanops::ops::cross_entropy
