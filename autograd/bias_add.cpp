#include "ops/bias_add.h"

#include "autograd/function.h"

namespace leanops::autograd {

struct BiasAdd : torch::autograd::Function<BiasAdd> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& bias, int64_t dim,
                            bool cublas) {
    save_dtypes(context, {x, bias});
    context->saved_data["dim"] = dim;
    context->saved_data["cublas"] = cublas;
    return below_autograd(keyed::bias_add, x, bias, dim, cublas);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto [x_dtype, bias_dtype] = wanted_gradients<2>(context);
    if (!bias_dtype) return {grads[0], {}, {}, {}};
    const at::Tensor grad_bias = keyed::bias_add_backward(grads[0], context->saved_data["dim"].toInt(), *bias_dtype,
                                                          context->saved_data["cublas"].toBool());
    return {grads[0], grad_bias, {}, {}};
  }
};

namespace {

at::Tensor recorded_bias_add(const at::Tensor& x, const at::Tensor& bias, int64_t dim, bool cublas) {
  return BiasAdd::apply(x, bias, dim, cublas);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<keyed::bias_add, plain::bias_add, recorded_bias_add>(library, "_bias_add");
  differentiate<keyed::bias_add_backward, plain::bias_add_backward>(library, "_bias_add_backward");
}

}  // namespace leanops::autograd
