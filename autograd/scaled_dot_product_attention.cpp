#include "autograd/function.h"
#include "ops/scaled_dot_product_attention/kernel_choice.h"
#include "ops/scaled_dot_product_attention/packed.h"
#include "ops/scaled_dot_product_attention/rotated_heads.h"

namespace leanops::autograd {

/// The caller may edit the output in place, so it is saved where autograd does not check it, beside a watch on it.
template <class BackwardArgs>
struct WithWatchedOutput : BackwardArgs {
  c10::IValue output_watch;

  auto fields() { return std::tuple_cat(BackwardArgs::fields(), std::tie(output_watch)); }

  void keep(const at::Tensor& fresh) {
    this->output = internals::unchecked_alias(fresh);
    output_watch = internals::watch_writes(fresh);
  }

  /// The kernels then work it out again.
  void forget_if_written() {
    if (this->output && internals::was_written(output_watch.toTensor())) this->output.reset();
  }
};

struct ScaledDotProductAttention : Function<ScaledDotProductAttention, ops::attention::Args> {
  using BackwardArgs = ops::attention::BackwardArgs;
  using Saved = WithWatchedOutput<BackwardArgs>;

  static Saved saved(const Args& args, const Result& result) {
    const auto& [output, logsumexp] = result;
    Saved saved{};
    static_cast<Args&>(saved) = args;
    saved.logsumexp = logsumexp;
    if (ops::attention::has_flash_kernel(args)) saved.keep(output);
    return saved;
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& wanted) {
    saved.grad = grads[0];
    saved.query_dtype = wanted[0];
    saved.key_dtype = wanted[1];
    saved.value_dtype = wanted[2];
    saved.mask_dtype = wanted[3];
    saved.forget_if_written();
    return with_undefined_grads(call<BackwardArgs>(saved), {wanted[0], wanted[1], wanted[2], wanted[3]});
  }
};

struct PackedAttention : DirectFunction<PackedAttention, ops::attention::PackedArgs, 2> {
  using BackwardArgs = ops::attention::PackedBackwardArgs;

  struct Saved : WithWatchedOutput<BackwardArgs> {
    ops::attention::Rotation rotation;

    auto fields() {
      return std::tuple_cat(WithWatchedOutput::fields(), std::tie(rotation.cos, rotation.sin, rotation.interleaved));
    }
  };

  static Saved saved(const Args& args, const Result& result) {
    const auto& [output, rotated, logsumexp] = result;
    const ops::attention::Args& split = args.split;
    const at::Tensor& packed = rotated.defined() ? rotated : args.packed;
    const BackwardArgs backward{{}, packed,       split.attn_mask, split.padding,     logsumexp,
                                {}, split.mask,   split.is_causal, split.given_scale, args.layout,
                                {}, split.masking};
    Saved saved{{backward, {}}, args.rotation};
    if (ops::attention::has_flash_kernel(split)) saved.keep(output);
    return saved;
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& wanted) {
    variable_list results{grads[1]};
    if (grads[0].defined()) {
      saved.grad = grads[0];
      saved.mask_dtype = wanted[1];
      saved.forget_if_written();
      results = call<BackwardArgs>(saved);
      if (grads[1].defined()) results[0] = results[0].add(grads[1]);
    }
    if (saved.rotation.cos) {
      const bool is_ours = !grads[1].defined() && !c10::GradMode::is_enabled() && is_direct(results[0]);
      results[0] = saved.rotation.applied(results[0], saved.layout, /*transposed=*/true, /*in_place=*/is_ours);
    }
    return results;
  }
};

struct RotatedHeads : DirectFunction<RotatedHeads, ops::attention::RotatedHeadsArgs, 3> {
  using Saved = Args;

  static Saved saved(Args args, const Result& /*result*/) {
    if (!args.rotation.has_norms()) args.packed.reset();
    return args;
  }

  static variable_list gradients(const Saved& saved, const variable_list& grads, const Wanted& wanted) {
    return saved.gradients(grads, wanted[1], wanted[2]);
  }
};

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<ScaledDotProductAttention::Args, ScaledDotProductAttention::record>(library);
  differentiate<ScaledDotProductAttention::BackwardArgs>(library);
  differentiate<PackedAttention::BackwardArgs>(library);
}

}  // namespace leanops::autograd

leanops::ops::attention::Heads leanops::ops::attention::as_one_node(const RotatedHeadsArgs& args) {
  return autograd::RotatedHeads::record_if_needed(args);
}

at::Tensor leanops::ops::attention::as_one_node(const PackedArgs& args) {
  return std::get<0>(autograd::PackedAttention::record_if_needed(args));
}
