#pragma once

#include <array>

#include "ops/common/outputs.h"

namespace leanops::ops::cross_entropy {

enum Reduction : uint8_t { kNone, kMean, kSum };

/// What this loss and `linear_cross_entropy` share.
struct Options {
  int64_t ignore_index, reduction;
  double label_smoothing;
  double scale = 1, softcap = 0;  // those of a math::LogitTransform

  /// From the arguments of a public op.
  static Options of(const char* op, int64_t ignore_index, std::string_view reduction, double label_smoothing,
                    double scale = 1, std::optional<double> softcap = std::nullopt);

  auto fields() { return std::tie(ignore_index, reduction, label_smoothing, scale, softcap); }
  void check(const char* op) const;
  bool transforms() const { return scale != 1 || softcap != 0; }

  Options unreduced() const { return {ignore_index, kNone, label_smoothing, scale, softcap}; }
  c10::SymIntArrayRef loss_size(const at::Tensor& target) const;
  at::Tensor reduced(const at::Tensor& losses, const at::Tensor& target) const;
  /// The upstream gradient of each row's loss, from that of the reduced loss. It may need broadcasting.
  at::Tensor grad_of_rows(const at::Tensor& grad, const at::Tensor& target) const;
};

/// Checks that there is an int64 target for each row of the operand `name`.
void check_target(const char* op, const char* name, const at::Tensor& rows, const at::Tensor& target);

/// Checks a tensor that must be in the compute type of the operand `name`.
void check_wide(const char* op, const char* name, const at::Tensor& operand, const char* wide_name,
                const at::Tensor& wide, c10::SymIntArrayRef size);

/// Checks that each target on the CPU is a class or is ignored.
void check_classes(const char* op, const at::Tensor& target, int64_t classes, int64_t ignore_index);

/// Where forward writes. `copy` is undefined, or gets the logits, with zeros in ignored rows.
struct Outputs {
  at::Tensor loss, softmax_stats, copy;

  std::tuple<at::Tensor, at::Tensor> result() const { return {loss, softmax_stats}; }
};

/// Gives the loss, and the numbers of a math::SoftmaxStats.
struct Args {
  static constexpr const char* kOp = "cross_entropy";
  static constexpr const char* kSchema =
      "_cross_entropy(Tensor logits, Tensor target, int ignore_index, int reduction, float label_smoothing, "
      "float scale, float softcap) -> (Tensor, Tensor)";
  using Result = std::tuple<at::Tensor, at::Tensor>;

  at::Tensor logits, target;
  Options options;

  auto fields() { return std::tuple_cat(std::tie(logits, target), options.fields()); }
  void check() const;
  Outputs allocate() const;
  bool is_empty() const { return target.numel() == 0; }
  Result definition() const;

  /// For a kernel: the logits as [outer, inner, classes] at most, with unbroken rows, and the target to match.
  Args as_rows() const;

  /// Whether a kernel may be called directly: the call is not empty, and nothing looks on or stands for its tensors.
  bool bypasses_dispatcher() const;
};

/// The differentiable loss of any tensors, DTensors among them.
at::Tensor loss_of(const Args& args);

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
      "int reduction, float label_smoothing, float scale, float softcap) -> Tensor";
  using Result = at::Tensor;

  at::Tensor grad;
  Args forward;
  at::Tensor softmax_stats;

  auto fields() {
    return std::tuple_cat(std::tie(grad, forward.logits, forward.target, softmax_stats), forward.options.fields());
  }
  void check() const;
  at::Tensor allocate() const { return at::empty_symint(forward.logits.sym_sizes(), forward.logits.options()); }
  bool is_empty() const { return forward.is_empty(); }
  Result definition() const;

  /// Returns these arguments as rows, with `grad` to match the target, and contiguous softmax stats.
  BackwardArgs as_rows() const;
};

/// Runs below the dispatcher. `out` is contiguous or a matrix with row padding, and may be the logits themselves.
void write_gradient(const BackwardArgs& args, const at::Tensor& out);

inline int64_t row_stride_of(const at::Tensor& out) {
  return out.dim() == 2 ? out.stride(0) : out.size(-1);
}

/// Only a build with CUDA defines those for it.
void forward_on_cpu(const Args& args, const Outputs& out);
void forward_on_cuda(const Args& args, const Outputs& out);
void backward_on_cpu(const BackwardArgs& args, const at::Tensor& grad_logits);
void backward_on_cuda(const BackwardArgs& args, const at::Tensor& grad_logits);

}  // namespace leanops::ops::cross_entropy
