#include "ops/value.h"

#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <numeric>

namespace leanops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor below_autograd(const at::Tensor& data, c10::SymIntArrayRef batch_shape, at::ScalarType dtype) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return repeat_value(data, batch_shape, dtype);
}

struct Value : torch::autograd::Function<Value> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& data, c10::SymIntArrayRef batch_shape,
                            at::ScalarType dtype) {
    context->saved_data["batch_dims"] = static_cast<int64_t>(batch_shape.size());
    context->saved_data["data_dtype"] = data.scalar_type();
    return below_autograd(data, batch_shape, dtype);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const at::ScalarType data_dtype = context->saved_data["data_dtype"].toScalarType();
    at::DimVector batch_dims(context->saved_data["batch_dims"].toInt());
    std::iota(batch_dims.begin(), batch_dims.end(), 0);
    at::Tensor grad = grads[0];
    // To `sum`, no dimensions means all of them.
    if (!batch_dims.empty()) {
      grad = grad.sum(at::IntArrayRef(batch_dims), /*keepdim=*/false, value_sum_dtype(data_dtype, grad.scalar_type()));
    }
    return {grad.to(data_dtype), {}, {}};
  }
};

at::Tensor with_autograd(const at::Tensor& data, c10::SymIntArrayRef batch_shape, at::ScalarType dtype) {
  if (data._fw_grad(/*level=*/0).defined()) return plain_value(data, batch_shape, dtype);
  if (data.requires_grad() && at::GradMode::is_enabled()) return Value::apply(data, batch_shape, dtype);
  return below_autograd(data, batch_shape, dtype);
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, Autograd, library) {
  library.impl("_value", TORCH_FN(with_autograd));
}

}  // namespace leanops
