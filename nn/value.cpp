#include <leanops/nn/value.h>
#include <leanops/value.h>

#include "nn/shared.h"
#include "ops/value/json.h"

namespace leanops::nn {

ValueImpl::ValueImpl(ValueOptions given) : options(std::move(given)) {
  const at::Tensor data = options.data();
  LEANOPS_CHECK_VALUE(data.defined(), "nn.Value", "data must be a tensor, but got an undefined one");
  const at::ScalarType dtype = options.dtype().value_or(data.scalar_type());
  check_floating("nn.Value", options.dtype() ? "dtype" : "data", dtype);
  options.device(options.device().value_or(data.device()))
      .data(data.detach().to(at::kCPU, dtype, /*non_blocking=*/false, /*copy=*/true));
  ValueImpl::reset();
}

void ValueImpl::reset() {
  // clone() calls this on a copy that still shares the original's parameter.
  const bool trains = value.defined() ? value.requires_grad() : !options.frozen();
  const at::Tensor& data = options.data();
  value = register_parameter("value", at::empty(data.sizes(), data.options().device(options.device())), trains);
  reset_parameters();
}

void ValueImpl::reset_parameters() {
  const at::NoGradGuard no_grad;
  value.copy_(options.data());
}

at::Tensor ValueImpl::forward(at::IntArrayRef batch_shape) {
  return leanops::value(value, batch_shape);
}

void ValueImpl::freeze() {
  value.set_requires_grad(false);
  value.mutable_grad().reset();  // An optimizer steps every parameter that has a gradient.
}

void ValueImpl::unfreeze() {
  value.set_requires_grad(true);
}

std::string ValueImpl::to_json() const {
  return value_to_json(value.detach(), !value.requires_grad());
}

Value Value::from_json(const std::string& text) {
  auto [data, frozen] = value_from_json(text);
  return Value(ValueOptions(std::move(data)).frozen(frozen));
}

void ValueImpl::pretty_print(std::ostream& stream) const {
  stream << "leanops::nn::Value(shape=" << value.sizes() << ", frozen=" << text_of(!value.requires_grad()) << ")";
}

std::vector<torch::nn::AnyValue> ValueImpl::_forward_populate_default_args(
    std::vector<torch::nn::AnyValue>&& arguments) {
  if (arguments.empty()) arguments.emplace_back(at::IntArrayRef());
  return std::move(arguments);
}

}  // namespace leanops::nn
