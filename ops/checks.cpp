#include "ops/checks.h"

#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <charconv>

#include "ops/backend.h"

namespace leanops {
namespace {

/// Every digit that matters: a stream would print 1.0000001 as 1.
std::string shortest_text(double number) {
  char text[32];
  return {text, std::to_chars(text, text + sizeof text, number).ptr};
}

std::string quoted_list(std::initializer_list<std::string_view> words) {
  std::string list;
  for (const auto word : words) list += c10::str(list.empty() ? "\"" : ", \"", word, "\"");
  return list;
}

}  // namespace

std::string dtype_name(at::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

void check_probability(const char* op, double p) {
  LEANOPS_CHECK_VALUE(p >= 0 && p <= 1, op, "p must be between 0 and 1, but got ", shortest_text(p));
}

void check_floating(const char* op, const char* name, at::ScalarType dtype) {
  LEANOPS_CHECK_TYPE(dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf || dtype == at::kDouble, op,
                     name, " must be float32, float64, float16 or bfloat16, but got ", dtype_name(dtype));
}

void check_served(const char* op, const char* name, const at::Tensor& tensor) {
  LEANOPS_CHECK_VALUE(tensor.defined(), op, name, " is an undefined tensor");
  LEANOPS_CHECK_TYPE(tensor.layout() == at::kStrided, op, name, " must be a strided tensor, but its layout is ",
                     tensor.layout());
  LEANOPS_CHECK_TYPE(!tensor.is_nested(), op, name, " must not be a nested tensor of strided layout");
  LEANOPS_CHECK_VALUE(!tensor.is_cuda() || backend_of(at::kCUDA), op, name, " is on ", tensor.device(),
                      ", but leanops was built without CUDA; `python -m leanops` says why");
}

void check_floating(const char* op, const char* name, const at::Tensor& tensor) {
  check_served(op, name, tensor);
  check_floating(op, name, tensor.scalar_type());
}

void check_same_device(const char* op, const char* name, const at::Tensor& tensor, const at::Tensor& x) {
  LEANOPS_CHECK_VALUE(tensor.device() == x.device(), op, name, " is on ", tensor.device(), ", but x is on ",
                      x.device());
}

void check_runs_along(const char* op, const char* name, const at::Tensor& vector, const at::Tensor& x, int64_t dim) {
  check_floating(op, name, vector);
  check_same_device(op, name, vector, x);
  LEANOPS_CHECK_VALUE(vector.dim() == 1, op, name, " must be 1-D, but its shape is ", vector.sym_sizes());
  LEANOPS_CHECK_VALUE(x.dim() > 0, op, name, " needs a dim to run along, but x is 0-dim");
  LEANOPS_CHECK_VALUE(vector.sym_size(0) == x.sym_size(dim), op, name, " has ", vector.sym_size(0),
                      " elements, but x has ", x.sym_size(dim), " along dim ", dim, " (x is ", x.sym_sizes(), ")");
}

void check_shaped_like(const char* op, const char* name, const at::Tensor& tensor, const at::Tensor& x) {
  check_floating(op, name, tensor);
  check_same_device(op, name, tensor, x);
  LEANOPS_CHECK_VALUE(tensor.sym_sizes() == x.sym_sizes(), op, name, " is ", tensor.sym_sizes(), ", but x is ",
                      x.sym_sizes());
}

int64_t checked_dim(const char* op, const char* name, int64_t dim, int64_t rank) {
  LEANOPS_CHECK_VALUE(dim >= -rank && dim < rank, op, name, " ", dim, " is out of range for a ", rank, "-dim tensor");
  return dim < 0 ? dim + rank : dim;
}

int64_t checked_choice(const char* op, const char* name, std::string_view value,
                       std::initializer_list<std::string_view> choices) {
  const auto* found = std::find(choices.begin(), choices.end(), value);
  LEANOPS_CHECK_VALUE(found != choices.end(), op, name, " must be one of ", quoted_list(choices), ", but got \"", value,
                      "\"");
  return found - choices.begin();
}

bool is_inside_backward() {
  return torch::autograd::get_current_graph_task_id() != -1;
}

}  // namespace leanops
