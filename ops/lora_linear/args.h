#pragma once

// A GEMM with a low-rank adapter, as one autograd node. Like `linear` it has no private op, and runs as its
// definition where it is traced, transformed or distributed.

#include <array>

#include "ops/common/mask.h"
#include "ops/gemm/gemm.h"

namespace leanops::ops::lora_linear {

constexpr const char* kOp = "lora_linear";

/// Adapters of one input can share their launches.
constexpr size_t kMostTogether = 3;
template <class Each>
using Several = c10::SmallVector<Each, kMostTogether>;

struct Outputs {
  at::Tensor y;
  at::Tensor low;  // dropout(x) down^T, perhaps with further columns of zeros
  /// down and up^T side by side, in the GEMM's dtype. The GPU's kernels make the first, perhaps with further rows of
  /// zeros. GEMMs make the second, if they have to round.
  at::Tensor adapters, adapters_by_gemms;
};

/// base + scale dropout(x) down^T up^T. The base is given, or else is x weight^T + bias.
struct Args {
  /// y, and what second derivatives go through: low, the downcast copies of x and the weight, and those of `Outputs`.
  using Result = std::array<at::Tensor, 6>;

  at::Tensor x;
  OptionalTensor weight, bias, base;
  at::Tensor down, up;
  double scale;
  Mask mask;
  bool is_unread = false;  // Only what backward needs is computed, and y has no values.

  auto fields() { return std::tie(x, weight, bias, base, down, up); }
  void check() const;
  Result run() const;
  at::Tensor definition() const;

  /// What every factor is rounded to, which is autocast's choice if that is on.
  at::ScalarType dtype() const;
  bool rounds_adapters_to(at::ScalarType dtype) const {
    return down.scalar_type() != dtype || up.scalar_type() != dtype;
  }
};

/// Holds a value for each operand, in the order of the fields of `Args`.
template <class Each>
struct ForOperands {
  Each x, weight, bias, base, down, up;
};

using Gradients = ForOperands<at::Tensor>;
using WantedGradients = ForOperands<GradDtype>;

/// What backward needs. A tensor is there only if some gradient needs it.
struct Saved {
  OptionalTensor x, weight;  // in the GEMM's dtype
  OptionalTensor down, up;   // unless they were rounded: as under autocast, an optimiser may then step before backward
  OptionalTensor low, adapters;
  Mask mask;
  double scale;
  int64_t in, rank, dtype_id;
  bool is_column_major;  // the weight, and so its gradient
  bool ran_kernels;

  auto fields() {
    return std::tie(x, weight, down, up, low, adapters, mask.key, mask.p, mask.index_map, scale, in, rank, dtype_id,
                    is_column_major, ran_kernels, mask.rows);
  }

  static Saved of(const Args& args, const Args::Result& result);

  at::ScalarType dtype() const { return static_cast<at::ScalarType>(dtype_id); }
};

/// The arguments of one adapter's backward. In a second derivative low and the copies have gradients of their own, and
/// `grad` may be undefined.
struct BackwardArgs {
  const Saved& saved;
  at::Tensor grad, grad_low, grad_adapters;
  gemm::Copies grad_copies;
  WantedGradients wanted;
};

/// Each pass, for adapters that have the same x.
Several<Args::Result> run_together(c10::ArrayRef<Args> adapters);
Several<Gradients> gradients_together(c10::ArrayRef<BackwardArgs> adapters);

/// x itself if nothing is dropped.
at::Tensor dropped(const at::Tensor& x, const Mask& mask);

/// The scale goes on the thin matrices, where it costs no pass over a wide one.
inline at::Tensor scaled(const at::Tensor& thin, double scale) {
  return scale == 1 ? thin : thin.mul(scale);
}

inline at::Tensor added_to(const at::Tensor& base, const at::Tensor& term) {
  return base.add(term).to(base.scalar_type()).contiguous();
}

/// Refuses a saved tensor that offloading has freed or emptied since forward.
void check_unchanged(const char* name, const OptionalTensor& tensor, at::IntArrayRef shape);

/// The tensor-core kernels, in cuda.cpp. Forward takes x, weight and bias in the GEMM's dtype, and backward its `grad`.
/// That gives the gradients of x, down and up.
bool has_cuda_kernels(const Args& args);
Several<Outputs> run_on_cuda(c10::ArrayRef<Args> adapters);
Several<Gradients> gradients_on_cuda(c10::ArrayRef<BackwardArgs> adapters);

}  // namespace leanops::ops::lora_linear
