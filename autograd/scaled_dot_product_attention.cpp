#include "autograd/function.h"
#include "ops/scaled_dot_product_attention/packed.h"
#include "ops/scaled_dot_product_attention/tiled.h"

namespace leanops::autograd {

struct ScaledDotProductAttention : Function<ScaledDotProductAttention, ops::attention::Args> {
  using BackwardArgs = ops::attention::BackwardArgs;

  /// The caller may edit the output in place, so it is saved where autograd does not check it, beside a watch on it.
  struct Saved : BackwardArgs {
    c10::IValue output_watch;

    auto fields() { return std::tuple_cat(BackwardArgs::fields(), std::tie(output_watch)); }
  };

  static Saved saved(const Args& args, const Result& result) {
    const auto& [output, statistics] = result;
    Saved saved{};
    static_cast<Args&>(saved) = args;
    saved.statistics = statistics;
    if (ops::attention::tiled_serves(args)) {
      saved.output = internals::unchecked_alias(output);
      saved.output_watch = internals::watch_writes(output);
    }
    return saved;
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& wanted) {
    saved.grad = grads[0];
    saved.query_dtype = wanted[0];
    saved.key_dtype = wanted[1];
    saved.value_dtype = wanted[2];
    saved.mask_dtype = wanted[3];
    if (saved.output && internals::was_written(saved.output_watch.toTensor())) saved.output.reset();
    return with_gaps(call<BackwardArgs>(saved), {wanted[0], wanted[1], wanted[2], wanted[3]});
  }
};

struct PackedAttention : DirectFunction<PackedAttention, ops::attention::PackedArgs> {
  using Saved = ops::attention::PackedBackwardArgs;

  static Saved saved(const Args& args, const Result& result) {
    const auto& [output, statistics] = result;
    const ops::attention::Args& split = args.split;
    const OptionalTensor kept = ops::attention::tiled_serves(split) ? OptionalTensor(output) : std::nullopt;
    return {{},         args.packed,     split.attn_mask,   split.padding, statistics, kept,
            split.mask, split.is_causal, split.given_scale, args.layout,   {}};
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& wanted) {
    saved.grad = grads[0];
    saved.mask_dtype = wanted[1];
    return call(saved);
  }
};

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<ScaledDotProductAttention::Args, ScaledDotProductAttention::record>(library);
  differentiate<ScaledDotProductAttention::BackwardArgs>(library);
  differentiate<PackedAttention::Saved>(library);
}

}  // namespace leanops::autograd

at::Tensor leanops::ops::attention::as_one_node(const PackedArgs& args) {
  return std::get<0>(autograd::PackedAttention::record_if_needed(args));
}
