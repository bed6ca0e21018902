#pragma once

// Argument checks. Each throws ValueError or TypeError in the form "leanops.<op>: <argument> ..., but got <value>".

#include <ATen/core/Tensor.h>

#include <initializer_list>
#include <string>
#include <string_view>

#include "ops/common/optional.h"

#define LEANOPS_CHECK_VALUE(condition, op, ...) TORCH_CHECK_VALUE(condition, "leanops.", op, ": ", __VA_ARGS__)
#define LEANOPS_CHECK_TYPE(condition, op, ...) TORCH_CHECK_TYPE(condition, "leanops.", op, ": ", __VA_ARGS__)

namespace leanops {

/// The name that Python users know: "float32", not "Float".
std::string dtype_name(at::ScalarType dtype);

void check_probability(const char* op, double p, const char* name = "p");

/// Checks that the dtype is float32, float64, float16 or bfloat16.
void check_floating(const char* op, const char* name, at::ScalarType dtype);

/// Checks that the tensor is defined, strided, and on a device that this build supports.
void check_supported(const char* op, const char* name, const at::Tensor& tensor);

/// Checks that the tensor is supported, and that its dtype is a floating one that the kernels take.
void check_floating(const char* op, const char* name, const at::Tensor& tensor);

/// The dtype that a private op was given as a number.
at::ScalarType checked_dtype(const char* op, const char* name, int64_t id);

/// Each dtype in which a backward op is to give a gradient.
void check_wanted(const char* op, std::initializer_list<std::optional<at::ScalarType>> dtypes);

/// An op's other operands are checked against this floating tensor. An operand that is missing passes every check.
class ReferenceOperand {
 public:
  ReferenceOperand(const char* op, const char* name, const at::Tensor& tensor);

  void check_same_device(const char* name, const at::Tensor& tensor) const;

  /// A floating 1-D tensor on the same device, as long as the reference operand is along `dim`.
  void check_runs_along(const char* name, const at::Tensor& vector, int64_t dim) const;
  void check_runs_along(const char* name, const OptionalTensor& vector, int64_t dim) const;

  /// A floating tensor on the same device, of the same shape.
  void check_shaped_alike(const char* name, const at::Tensor& tensor) const;
  void check_shaped_alike(const char* name, const OptionalTensor& tensor) const;

 private:
  const char *op_, *name_;
  const at::Tensor& tensor_;
};

/// Returns `dim` as a non-negative dimension.
int64_t checked_dim(const char* op, const char* name, int64_t dim, int64_t rank);

/// Returns the position of `value` among `choices`.
int64_t checked_choice(const char* op, const char* name, std::string_view value,
                       c10::ArrayRef<std::string_view> choices);

}  // namespace leanops
