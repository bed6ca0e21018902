#pragma once

// The GEMM inside `linear` and `lora_linear`, and its gradients. Their casts and views make no autograd nodes.

#include "ops/common/outputs.h"

namespace leanops::ops::gemm {

constexpr const char* kOp = "linear";

/// From this width on, padding fills whole cache lines.
constexpr int64_t kWide = 1024, kWideAlignment = 64;

/// A GEMM's operands in its own dtype, where they had another. No such copy is kept beyond the call's backward.
struct Copies {
  at::Tensor x, weight;
};

/// x times the transpose of each weight, with the results side by side.
struct Gemm {
  at::Tensor x;            // [..., in]
  Tensors weights;         // each [out, in]
  bool is_unread = false;  // `run` makes only the copies, and its result has no values.

  void check() const;

  /// What the operands are cast to, which is autocast's choice if that is on.
  at::ScalarType dtype() const;
  at::SymDimVector shape() const;

  /// Computes the GEMM by differentiable calls that torch's tools know. A bias has the GEMM's dtype.
  at::Tensor definition(const OptionalTensor& bias) const;

  /// Runs the GEMM below autograd, with a bias for each weight or with none. At a padded width, the result has row
  /// padding.
  at::Tensor run(at::TensorList biases, Copies& copies) const;
};

/// What a GEMM's backward needs: x for the weights' gradients, and the weights for that of x.
struct SavedGemm {
  OptionalTensor x;
  Tensors weights;
  std::vector<int64_t> widths;  // of each weight's result, if there are several
  int64_t in, dtype_id;
  bool is_column_major;  // the weight, and so its gradient

  auto fields() { return std::tie(x, weights, widths, in, dtype_id, is_column_major); }

  static SavedGemm of(const Gemm& gemm, const Copies& copies);

  at::ScalarType dtype() const { return static_cast<at::ScalarType>(dtype_id); }

  /// Refuses an operand that offloading has freed or emptied since forward.
  void check(const at::Tensor& grad) const;

  /// Returns the gradients of x and of each weight, in the `wanted` dtypes. In a second derivative the copies have
  /// gradients of their own, and `grad` may be undefined. If the GEMM can add to `pending`, a gradient that x has
  /// already and that nothing else holds, it takes that over.
  std::vector<at::Tensor> gradients(const at::Tensor& grad, const Copies& grad_copies, c10::ArrayRef<GradDtype> wanted,
                                    at::Tensor* pending = nullptr) const;

  /// Each weight's part of a tensor that runs along all of them in its first dimension.
  std::vector<at::Tensor> parts_of(const at::Tensor& stacked) const;
};

/// The width at which a GEMM reads or writes a matrix of this size.
int64_t padded_width(int64_t width, int64_t rows, at::ScalarType dtype, at::Device device);

/// The tensors one after another along their first dimension, in this dtype.
at::Tensor stacked(at::TensorList parts, at::ScalarType dtype);

/// A dtype that can hold each of these, or none if there is none.
GradDtype widest(c10::ArrayRef<GradDtype> dtypes);

/// The sum of two gradients, either of which may be undefined.
inline at::Tensor sum_of(const at::Tensor& first, const at::Tensor& second) {
  return !first.defined() ? second : second.defined() ? first.add(second) : first;
}

}  // namespace leanops::ops::gemm
