#include "ops/scaled_dot_product_attention.h"

#include "autograd/function.h"

namespace leanops::autograd {

struct ScaledDotProductAttention : torch::autograd::Function<ScaledDotProductAttention> {
  static constexpr size_t kArguments = 8;

  /// The statistics leave by a pointer, because compiled autograd refuses `mark_non_differentiable`.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& query, const at::Tensor& key,
                            const at::Tensor& value, const OptionalTensor& attn_mask, const Mask& mask, bool is_causal,
                            std::optional<double> scale, at::Tensor* statistics_out) {
    const auto [output, statistics] = below_autograd(keyed::scaled_dot_product_attention, query, key, value, attn_mask,
                                                     or_undefined(mask.key), mask.p, mask.index_map, is_causal, scale);
    save(context, {query, key, value, or_undefined(attn_mask), statistics}, mask);
    save_dtypes(context, {query, key, value, attn_mask});
    context->saved_data["is_causal"] = is_causal;
    context->saved_data["scale"] = scale;
    *statistics_out = statistics;
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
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

AttentionOutputs recorded_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                    const OptionalTensor& attn_mask, const at::Tensor& dropout_key, double p,
                                    c10::SymIntArrayRef index_map, bool is_causal, std::optional<double> scale) {
  at::Tensor statistics;
  const at::Tensor output = ScaledDotProductAttention::apply(
      query, key, value, attn_mask, Mask{dropout_key, p, index_map.vec()}, is_causal, scale, &statistics);
  return {output, statistics};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<keyed::scaled_dot_product_attention, plain::scaled_dot_product_attention, recorded_attention>(
      library, "_scaled_dot_product_attention");
  differentiate<keyed::scaled_dot_product_attention_backward, plain::scaled_dot_product_attention_backward>(
      library, "_scaled_dot_product_attention_backward");
}

}  // namespace leanops::autograd
