#pragma once

// The dtypes and shapes of results. A backward op takes a dtype for each gradient that is wanted, and returns only
// those.

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <optional>
#include <vector>

#include "ops/common/optional.h"

namespace leanops {

using GradDtype = std::optional<at::ScalarType>;

inline bool is_double(const at::Tensor& tensor) {
  return tensor.defined() && tensor.scalar_type() == at::kDouble;
}
inline bool is_double(const OptionalTensor& tensor) {
  return is_double(or_undefined(tensor));
}
inline bool is_double(std::optional<at::ScalarType> dtype) {
  return dtype == at::kDouble;
}

/// float64 if any of these tensors or dtypes is, else float32.
template <class... Operands>
at::ScalarType compute_dtype(const Operands&... operands) {
  return (is_double(operands) || ...) ? at::kDouble : at::kFloat;
}

inline at::Tensor gradient_like(const at::Tensor& like, GradDtype dtype) {
  return dtype ? at::empty_like(like, like.options().dtype(dtype)) : at::Tensor();
}

/// Allocates the sum of `grad` over every dimension but `dim`. No kernel runs on an empty `grad`, so that sum is zeroed
/// here.
inline at::Tensor sums_along(const at::Tensor& grad, int64_t dim, GradDtype dtype) {
  if (!dtype) return {};
  at::Tensor sums = at::empty_symint({grad.sym_size(dim)}, grad.options().dtype(dtype));
  return !grad.is_meta() && grad.numel() == 0 ? sums.zero_() : sums;
}

inline at::Tensor converted(const at::Tensor& gradient, GradDtype dtype) {
  return dtype ? gradient.to(*dtype) : at::Tensor();
}

/// The definition of `sums_along`'s sum.
inline at::Tensor summed_along(const at::Tensor& grad, int64_t dim, GradDtype dtype) {
  if (!dtype) return {};
  return grad.to(compute_dtype(grad, dtype)).movedim(dim, -1).sum_to_size_symint({grad.sym_size(dim)}).to(*dtype);
}

inline std::vector<at::Tensor> only_defined(std::initializer_list<at::Tensor> tensors) {
  std::vector<at::Tensor> defined;
  defined.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined()) defined.push_back(tensor);
  }
  return defined;
}

/// Undoes `only_defined`.
inline std::vector<at::Tensor> with_undefined_grads(std::vector<at::Tensor> defined,
                                                    std::initializer_list<GradDtype> wanted) {
  std::vector<at::Tensor> all;
  all.reserve(wanted.size());
  auto next = defined.begin();
  for (const GradDtype& dtype : wanted) all.push_back(dtype ? std::move(*next++) : at::Tensor());
  return all;
}

}  // namespace leanops
