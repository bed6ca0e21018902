#include "autograd/bias_dropout_add.h"

namespace leanops::autograd {

struct BiasDropoutAdd : torch::autograd::Function<BiasDropoutAdd> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const OptionalTensor& bias,
                            const OptionalTensor& residual, const Mask& mask, int64_t activation) {
    const bool activated = static_cast<math::Activation>(activation) != math::Activation::kNone;
    save(context, activated ? variable_list{x, or_undefined(bias)} : variable_list(2), mask);
    save_dtypes(context, {x, bias, residual});
    context->saved_data["activation"] = activation;
    return below_autograd(keyed::bias_dropout_add, x, bias, residual, mask.key, mask.p, mask.index_map, activation);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const auto [x_dtype, bias_dtype, residual_dtype] = wanted_gradients<3>(context);
    const variable_list results =
        epilogue_gradients(grads[0], if_defined(saved[0]), if_defined(saved[1]), saved_mask(context, saved, grads[0]),
                           context->saved_data["activation"].toInt(), x_dtype, bias_dtype);
    return {results[0], results[1], residual_dtype ? grads[0] : at::Tensor(), {}, {}};
  }
};

namespace {

at::Tensor recorded_epilogue(const at::Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual,
                             const OptionalTensor& key, double p, c10::SymIntArrayRef index_map, int64_t activation) {
  return BiasDropoutAdd::apply(x, bias, residual, Mask{key, p, index_map.vec()}, activation);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<keyed::bias_dropout_add, plain::bias_dropout_add, recorded_epilogue>(library, "_bias_dropout_add");
  differentiate<keyed::bias_dropout_add_backward, plain::bias_dropout_add_backward>(library,
                                                                                    "_bias_dropout_add_backward");
}

}  // namespace leanops::autograd
