#include "autograd/function.h"
#include "ops/scaled_dot_product_attention/kernel_choice.h"
#include "ops/scaled_dot_product_attention/packed.h"

namespace leanops::autograd {

struct ScaledDotProductAttention : Function<ScaledDotProductAttention, ops::attention::Args> {
  using BackwardArgs = ops::attention::BackwardArgs;

  /// The caller may edit the output in place, so it is saved where autograd does not check it, beside a watch on it.
  struct Saved : BackwardArgs {
    c10::IValue output_watch;

    auto fields() { return std::tuple_cat(BackwardArgs::fields(), std::tie(output_watch)); }
  };

  static Saved saved(const Args& args, const Result& result) {
    const auto& [output, logsumexp] = result;
    Saved saved{};
    static_cast<Args&>(saved) = args;
    saved.logsumexp = logsumexp;
    if (ops::attention::has_flash_kernel(args)) {
      saved.output = internals::unchecked_alias(output);
      saved.output_watch = internals::watch_writes(output);
    }
    return saved;
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& wanted) {
    // The kernels then work it out again.
    if (saved.output && internals::was_written(saved.output_watch.toTensor())) saved.output.reset();
    return ops::attention::gradients(std::move(saved), grads[0], wanted);
  }
};

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<ScaledDotProductAttention::Args, ScaledDotProductAttention::record>(library);
  differentiate<ScaledDotProductAttention::BackwardArgs>(library);
  differentiate<ops::attention::PackedBackwardArgs>(library);
}

}  // namespace leanops::autograd
