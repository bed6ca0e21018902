#pragma once

#include <ATen/core/Tensor.h>

namespace leanops {

/// The most dimensions that torch can sum over, and so the most that a value or its batch may have.
constexpr size_t kMaxValueDims = 64;

/// The private op `_value`: `value` on checked arguments. ops/tracing.h says why the dtype is a number.
at::Tensor repeat_value(const at::Tensor& data, c10::SymIntArrayRef batch_shape, int64_t dtype_id);

/// The same in differentiable ATen calls.
at::Tensor plain_value(const at::Tensor& data, c10::SymIntArrayRef batch_shape, int64_t dtype_id);

/// The dtype in which the batch's gradients are summed.
inline at::ScalarType value_sum_dtype(at::ScalarType data, at::ScalarType output) {
  return data == at::kDouble || output == at::kDouble ? at::kDouble : at::kFloat;
}

}  // namespace leanops
