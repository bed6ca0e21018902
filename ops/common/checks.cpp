#include "ops/common/checks.h"

#include <algorithm>
#include <charconv>

#include "ops/common/devices.h"
#include "ops/common/torch_internals.h"

namespace leanops {
namespace {

/// Every digit that matters: a stream would print 1.0000001 as 1.
std::string shortest_text(double number) {
  char text[32];
  return {text, std::to_chars(text, text + sizeof text, number).ptr};
}

std::string quoted_list(c10::ArrayRef<std::string_view> words) {
  std::string list;
  for (const auto word : words) list += c10::str(list.empty() ? "\"" : ", \"", word, "\"");
  return list;
}

}  // namespace

std::string dtype_name(at::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

void check_probability(const char* op, double p, const char* name) {
  LEANOPS_CHECK_VALUE(p >= 0 && p <= 1, op, name, " must be between 0 and 1, but got ", shortest_text(p));
}

void check_floating(const char* op, const char* name, at::ScalarType dtype) {
  LEANOPS_CHECK_TYPE(dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf || dtype == at::kDouble, op,
                     name, " must be float32, float64, float16 or bfloat16, but got ", dtype_name(dtype));
}

void check_supported(const char* op, const char* name, const at::Tensor& tensor) {
  LEANOPS_CHECK_VALUE(tensor.defined(), op, name, " is an undefined tensor");
  LEANOPS_CHECK_TYPE(tensor.layout() == at::kStrided, op, name, " must be a strided tensor, but its layout is ",
                     tensor.layout());
  LEANOPS_CHECK_TYPE(!tensor.is_nested(), op, name, " must not be a nested tensor of strided layout");
  LEANOPS_CHECK_VALUE(!tensor.is_cuda() || kWithCuda || internals::is_rocm(), op, name, " is on ", tensor.device(),
                      ", but leanops was built without CUDA; `python -m leanops` says why");
}

void check_floating(const char* op, const char* name, const at::Tensor& tensor) {
  check_supported(op, name, tensor);
  check_floating(op, name, tensor.scalar_type());
}

at::ScalarType checked_dtype(const char* op, const char* name, int64_t id) {
  LEANOPS_CHECK_VALUE(id >= 0 && id < static_cast<int64_t>(at::ScalarType::Undefined), op, name,
                      " must be the number of a dtype, but got ", id);
  check_floating(op, name, static_cast<at::ScalarType>(id));
  return static_cast<at::ScalarType>(id);
}

void check_wanted(const char* op, std::initializer_list<std::optional<at::ScalarType>> dtypes) {
  for (const auto& dtype : dtypes) {
    if (dtype) checked_dtype(op, "a gradient's dtype", static_cast<int64_t>(*dtype));
  }
}

ReferenceOperand::ReferenceOperand(const char* op, const char* name, const at::Tensor& tensor)
    : op_(op), name_(name), tensor_(tensor) {
  check_floating(op, name, tensor);
}

void ReferenceOperand::check_same_device(const char* name, const at::Tensor& tensor) const {
  LEANOPS_CHECK_VALUE(tensor.device() == tensor_.device(), op_, name, " is on ", tensor.device(), ", but ", name_,
                      " is on ", tensor_.device());
}

void ReferenceOperand::check_runs_along(const char* name, const at::Tensor& vector, int64_t dim) const {
  check_floating(op_, name, vector);
  check_same_device(name, vector);
  LEANOPS_CHECK_VALUE(vector.dim() == 1, op_, name, " must be 1-D, but its shape is ", vector.sym_sizes());
  LEANOPS_CHECK_VALUE(tensor_.dim() > 0, op_, name, " needs a dim to run along, but ", name_, " is 0-dim");
  LEANOPS_CHECK_VALUE(vector.sym_size(0) == tensor_.sym_size(dim), op_, name, " has ", vector.sym_size(0),
                      " elements, but ", name_, " has ", tensor_.sym_size(dim), " along dim ", dim, " (", name_, " is ",
                      tensor_.sym_sizes(), ")");
}

void ReferenceOperand::check_runs_along(const char* name, const OptionalTensor& vector, int64_t dim) const {
  if (vector) check_runs_along(name, *vector, dim);
}

void ReferenceOperand::check_shaped_alike(const char* name, const at::Tensor& tensor) const {
  check_floating(op_, name, tensor);
  check_same_device(name, tensor);
  LEANOPS_CHECK_VALUE(tensor.sym_sizes() == tensor_.sym_sizes(), op_, name, " is ", tensor.sym_sizes(), ", but ", name_,
                      " is ", tensor_.sym_sizes());
}

void ReferenceOperand::check_shaped_alike(const char* name, const OptionalTensor& tensor) const {
  if (tensor) check_shaped_alike(name, *tensor);
}

int64_t checked_dim(const char* op, const char* name, int64_t dim, int64_t rank) {
  LEANOPS_CHECK_VALUE(dim >= -rank && dim < rank, op, name, " ", dim, " is out of range for a ", rank, "-dim tensor");
  return dim < 0 ? dim + rank : dim;
}

int64_t checked_choice(const char* op, const char* name, std::string_view value,
                       c10::ArrayRef<std::string_view> choices) {
  const auto* found = std::find(choices.begin(), choices.end(), value);
  LEANOPS_CHECK_VALUE(found != choices.end(), op, name, " must be one of ", quoted_list(choices), ", but got \"", value,
                      "\"");
  return found - choices.begin();
}

}  // namespace leanops
