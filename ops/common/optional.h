#pragma once

// Schemas mark a missing argument with an empty optional; LibTorch and the kernels with an undefined tensor or an
// empty list.

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

namespace leanops {

using OptionalTensor = std::optional<at::Tensor>;
using Tensors = c10::SmallVector<at::Tensor, 3>;

inline const at::Tensor& or_undefined(const at::Tensor& tensor) {
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): used within one expression.
}

inline const at::Tensor& or_undefined(const OptionalTensor& tensor) {
  static const at::Tensor undefined;
  return tensor ? *tensor : undefined;
}

inline OptionalTensor if_defined(const OptionalTensor& tensor) {
  return tensor && tensor->defined() ? tensor : std::nullopt;
}

inline at::OptionalSymIntArrayRef if_given(const std::vector<int64_t>& list) {
  return list.empty() ? at::OptionalSymIntArrayRef() : c10::fromIntArrayRefSlow(list);
}

}  // namespace leanops
