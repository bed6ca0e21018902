#include "ops/bias_dropout_add_norm.h"

#include "autograd/bias_dropout_add.h"

namespace leanops::autograd {

struct BiasDropoutAddNorm : torch::autograd::Function<BiasDropoutAddNorm> {
  static constexpr size_t kArguments = 10;

  /// The statistics leave by a pointer, because compiled autograd refuses `mark_non_differentiable`.
  static variable_list forward(AutogradContext* context, const at::Tensor& x, const OptionalTensor& bias,
                               const OptionalTensor& residual, const at::Tensor& norm_weight,
                               const OptionalTensor& norm_bias, const Mask& mask, bool centred, double eps,
                               int64_t out_dtype_id, at::Tensor* statistics_out) {
    const auto [normed, total, statistics] =
        below_autograd(keyed::bias_dropout_add_norm, x, bias, residual, norm_weight, norm_bias, mask.key, mask.p,
                       mask.index_map, centred, eps, out_dtype_id);
    save(context, {total, statistics, norm_weight}, mask);
    save_dtypes(context, {x, bias, residual, norm_weight, norm_bias});
    context->saved_data["eps"] = eps;
    context->set_materialize_grads(false);
    *statistics_out = statistics;
    return {normed, total};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list results;
    if (grads[0].defined()) {
      results = through_norm(context, grads[0], if_defined(grads[1]));
    } else if (grads[1].defined()) {
      results = around_norm(context, grads[1]);
    }
    results.resize(kArguments);
    return results;
  }

  static variable_list through_norm(AutogradContext* context, const at::Tensor& grad_normed,
                                    const OptionalTensor& grad_total) {
    const variable_list saved = context->get_saved_variables();
    const Mask mask = saved_mask(context, saved, grad_normed);
    const auto [x, bias, residual, norm_weight, norm_bias] = wanted_gradients<5>(context);
    // With nothing dropped, x and the residual have one gradient, which is written once.
    const bool shared = !mask.drops() && x && x == residual;
    const WantedAs own_residual = shared ? std::nullopt : residual;
    variable_list results =
        with_gaps(keyed::bias_dropout_add_norm_backward(grad_normed, grad_total, saved[0], saved[1], saved[2], mask.key,
                                                        mask.p, mask.index_map, context->saved_data["eps"].toDouble(),
                                                        x, bias, own_residual, norm_weight, norm_bias),
                  {x, bias, own_residual, norm_weight, norm_bias});
    if (shared) results[2] = results[0];
    return results;
  }

  static variable_list around_norm(AutogradContext* context, const at::Tensor& grad_total) {
    const Mask mask = saved_mask(context, context->get_saved_variables(), grad_total);
    const auto [x, bias, residual] = wanted_gradients<3>(context);
    variable_list results =
        epilogue_gradients(grad_total, {}, {}, mask, static_cast<int64_t>(math::Activation::kNone), x, bias);
    results.push_back(residual ? grad_total : at::Tensor());
    return results;
  }
};

namespace {

NormOutputs recorded_norm(const at::Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual,
                          const at::Tensor& norm_weight, const OptionalTensor& norm_bias, const OptionalTensor& key,
                          double p, c10::SymIntArrayRef index_map, bool centred, double eps, int64_t out_dtype_id) {
  at::Tensor statistics;
  const variable_list outputs =
      BiasDropoutAddNorm::apply(x, bias, residual, norm_weight, norm_bias, Mask{key, p, index_map.vec()}, centred, eps,
                                out_dtype_id, &statistics);
  return {outputs[0], outputs[1], statistics};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<keyed::bias_dropout_add_norm, plain::bias_dropout_add_norm, recorded_norm>(library,
                                                                                           "_bias_dropout_add_norm");
  differentiate<keyed::bias_dropout_add_norm_backward, plain::bias_dropout_add_norm_backward>(
      library, "_bias_dropout_add_norm_backward");
}

}  // namespace leanops::autograd
