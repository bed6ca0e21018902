#include "ops/scaled_dot_product_attention.h"

#include "autograd/function.h"

namespace leanops::autograd {

struct ScaledDotProductAttention : torch::autograd::Function<ScaledDotProductAttention> {
  static constexpr size_t kArguments = 7;

  static variable_list forward(AutogradContext* context, const at::Tensor& query, const at::Tensor& key,
                               const at::Tensor& value, const OptionalTensor& attn_mask, const Mask& mask,
                               bool is_causal, std::optional<double> scale) {
    const auto [output, statistics] = below_autograd(keyed::scaled_dot_product_attention, query, key, value, attn_mask,
                                                     or_undefined(mask.key), mask.p, mask.index_map, is_causal, scale);
    save(context, {query, key, value, or_undefined(attn_mask), statistics}, mask);
    save_dtypes(context, {query, key, value, attn_mask});
    context->saved_data["is_causal"] = is_causal;
    context->saved_data["scale"] = scale;
    context->mark_non_differentiable({statistics});
    context->set_materialize_grads(false);
    return {output, statistics};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    if (!grads[0].defined()) return variable_list(kArguments);
    const variable_list saved = context->get_saved_variables();
    const Mask mask = saved_mask(context, saved, grads[0]);
    const auto [query, key, value, attn_mask] = wanted_gradients<4>(context);
    variable_list results =
        with_gaps(keyed::scaled_dot_product_attention_backward(
                      grads[0], saved[0], saved[1], saved[2], if_defined(saved[3]), saved[4], or_undefined(mask.key),
                      mask.p, mask.index_map, context->saved_data["is_causal"].toBool(),
                      context->saved_data["scale"].toOptional<double>(), query, key, value, attn_mask),
                  {query, key, value, attn_mask});
    results.resize(kArguments);
    return results;
  }
};

namespace {

AttentionOutputs recorded(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const OptionalTensor& attn_mask, const at::Tensor& dropout_key, double p,
                          c10::SymIntArrayRef index_map, bool is_causal, std::optional<double> scale) {
  const variable_list outputs = ScaledDotProductAttention::apply(
      query, key, value, attn_mask, Mask{dropout_key, p, index_map.vec()}, is_causal, scale);
  return {outputs[0], outputs[1]};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<keyed::scaled_dot_product_attention, plain::scaled_dot_product_attention, recorded>(
      library, "_scaled_dot_product_attention");
  differentiate<keyed::scaled_dot_product_attention_backward, plain::scaled_dot_product_attention_backward>(
      library, "_scaled_dot_product_attention_backward");
}

}  // namespace leanops::autograd
