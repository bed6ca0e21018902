#pragma once

// Argument checks. Each throws ValueError or TypeError in the form "leanops.<op>: <argument> ..., but got <value>".

#include <ATen/core/Tensor.h>

#include <initializer_list>
#include <string>
#include <string_view>

#define LEANOPS_CHECK_VALUE(condition, op, ...) TORCH_CHECK_VALUE(condition, "leanops.", op, ": ", __VA_ARGS__)
#define LEANOPS_CHECK_TYPE(condition, op, ...) TORCH_CHECK_TYPE(condition, "leanops.", op, ": ", __VA_ARGS__)

namespace leanops {

/// The name that Python users know: "float32", not "Float".
std::string dtype_name(at::ScalarType dtype);

void check_probability(const char* op, double p);

/// float32, float64, float16 or bfloat16.
void check_floating(const char* op, const char* name, at::ScalarType dtype);

/// A defined, strided tensor on a device that this build serves.
void check_served(const char* op, const char* name, const at::Tensor& tensor);

/// Both of the above.
void check_floating(const char* op, const char* name, const at::Tensor& tensor);

void check_same_device(const char* op, const char* name, const at::Tensor& tensor, const at::Tensor& x);

/// A floating 1-D tensor on x's device, as long as x is along `dim`.
void check_runs_along(const char* op, const char* name, const at::Tensor& vector, const at::Tensor& x, int64_t dim);

/// A floating tensor on x's device, of x's shape.
void check_shaped_like(const char* op, const char* name, const at::Tensor& tensor, const at::Tensor& x);

/// Returns `dim` as a non-negative dimension.
int64_t checked_dim(const char* op, const char* name, int64_t dim, int64_t rank);

/// Returns the position of `value` among `choices`.
int64_t checked_choice(const char* op, const char* name, std::string_view value,
                       std::initializer_list<std::string_view> choices);

/// Checkpointing recomputes forward inside a backward pass, and restores only torch's default generators first.
bool is_inside_backward();

}  // namespace leanops
