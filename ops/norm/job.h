#pragma once

// LayerNorm and RMSNorm over the last dimension, alone or of an epilogue's result: one kernel on each device. Each job
// here has a `cpu::run(job, outputs)` and a `cuda::run(job, outputs)`, whose tensors are all contiguous and not empty.

#include "ops/common/epilogue.h"

namespace leanops {

/// What the normalised rows are multiplied by: the weight plus an offset, or 1 if there is no weight.
struct NormScale {
  at::Tensor weight;
  double weight_offset = 0;

  /// Returns what a kernel adds to the weight, given that it reads a missing one as zeros. Adding -0 changes no bit.
  double addend() const { return !weight.defined() ? 1 : weight_offset == 0 ? -0.0 : weight_offset; }
};

struct NormRows {
  at::Tensor normed;
  at::Tensor total;      // the epilogue's result. If undefined, the epilogue must have no stage, and x is normed
  at::Tensor rstd_mean;  // [1 or 2, rows]: 1 / standard deviation, then the mean if the norm is centred
  at::Tensor copy;       // of a float32 `normed`, in 16 bits, if it is wanted
};

/// Writes NormRows.
struct Norm {
  Epilogue sum;  // with no activation
  NormScale scale;
  at::Tensor bias;
  bool centred;
  double eps;
};

/// An undefined gradient is not wanted.
struct NormGradients {
  struct Dtypes {
    GradDtype x, bias, residual, norm_weight, norm_bias;
  };

  at::Tensor x, bias, residual, norm_weight, norm_bias;

  static NormGradients empty(const at::Tensor& total, const Dtypes& dtypes);
  std::vector<at::Tensor> result() const { return only_defined({x, bias, residual, norm_weight, norm_bias}); }
};

/// Writes NormGradients. The gradients of `copy` and `total` may be undefined.
struct NormBackward {
  at::Tensor grad_normed, grad_copy, grad_total, total, rstd_mean;
  NormScale scale;
  Mask mask;

  bool centred() const { return rstd_mean.sym_size(0) == 2; }
};

/// The kernels write whole rows in order, so an output in another format is copied from a contiguous stand-in.
class RowMajorOutput {
 public:
  explicit RowMajorOutput(const at::Tensor& output)
      : output_(output),
        rows_(output.is_meta() || output.is_contiguous() ? output : at::empty(output.sizes(), output.options())) {}

  const at::Tensor& rows() const { return rows_; }
  at::Tensor result() const { return rows_.is_same(output_) ? output_ : output_.copy_(rows_); }

 private:
  at::Tensor output_, rows_;
};

at::Tensor empty_rstd_mean(const at::Tensor& x, bool centred, at::ScalarType dtype);

/// Whether the argument `norm` names a norm that subtracts the mean.
bool is_centred(const char* op, std::string_view norm);

void check_eps(const char* op, double eps);

/// As a backward op gets them, for the tensor that was normed. They must be `least` or wider.
void check_rstd_mean(const char* op, const at::Tensor& rstd_mean, const char* name, const at::Tensor& rows,
                     at::ScalarType least);

namespace definition {

/// The norm of `rows`, and its rstd and mean, all in the dtype of `rows`. It ignores the job's epilogue.
std::pair<at::Tensor, at::Tensor> normed(const at::Tensor& rows, const Norm& job);

NormGradients norm_gradients(const NormBackward& job, double eps, const NormGradients::Dtypes& dtypes);

}  // namespace definition
}  // namespace leanops
