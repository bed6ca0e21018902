#include "ops/value.h"

#include <numeric>

#include "autograd/function.h"

namespace leanops::autograd {

struct Value : torch::autograd::Function<Value> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& data, c10::SymIntArrayRef batch_shape,
                            int64_t dtype_id) {
    context->saved_data["batch_dims"] = static_cast<int64_t>(batch_shape.size());
    context->saved_data["data_dtype"] = data.scalar_type();
    return below_autograd(repeat_value, data, batch_shape, dtype_id);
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

namespace {

at::Tensor recorded_value(const at::Tensor& data, c10::SymIntArrayRef batch_shape, int64_t dtype_id) {
  return Value::apply(data, batch_shape, dtype_id);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<repeat_value, plain_value, recorded_value>(library, "_value");
}

}  // namespace leanops::autograd
