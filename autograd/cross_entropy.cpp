#include "autograd/function.h"
#include "ops/cross_entropy/args.h"
#include "ops/gemm/gemm.h"

namespace leanops::autograd {

/// It saves a copy of the logits, since the caller may edit them. Where nobody else can hold that copy, backward turns
/// it into the gradient, so the two never take memory at once.
struct CrossEntropy : DirectFunction<CrossEntropy, ops::cross_entropy::CopyingArgs, 2> {
  using BackwardArgs = ops::cross_entropy::BackwardArgs;
  using ForwardArgs = ops::cross_entropy::Args;

  struct Saved : BackwardArgs {
    bool owns_logits;

    auto fields() { return std::tuple_cat(BackwardArgs::fields(), std::tie(owns_logits)); }
  };

  static ForwardArgs::Result record_with_copy(const ForwardArgs& args) {
    args.check();
    auto [loss, copy, softmax_stats] = record({args});
    return {std::move(loss), std::move(softmax_stats)};
  }

  static Saved saved(const Args& args, const Result& result) {
    const auto& [loss, copy, softmax_stats] = result;
    const ForwardArgs forward{copy.defined() ? copy : args.logits, args.target, args.options};
    return {{{}, forward, softmax_stats}, args.bypasses_dispatcher() && !internals::has_saved_tensor_hooks()};
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& /*wanted*/) {
    saved.grad = grads[0];
    return {ops::gemm::sum_of(saved.grad.defined() ? gradient(saved) : at::Tensor(), grads[1])};
  }

 private:
  static at::Tensor gradient(const Saved& saved) {
    const BackwardArgs& args = saved;
    const bool is_recorded =
        c10::GradMode::is_enabled() || !is_kernel_readable(args.grad) || !is_kernel_readable(args.softmax_stats);
    const bool overwrites = saved.owns_logits && !internals::retains_graph();
    if (!overwrites || is_recorded || !args.forward.bypasses_dispatcher()) return call(args);
    at::Tensor out = internals::unchecked_alias(args.forward.logits);
    write_gradient(args, out);
    return out;
  }
};

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<CrossEntropy::ForwardArgs, CrossEntropy::record_with_copy>(library);
  differentiate<CrossEntropy::BackwardArgs>(library);
}

}  // namespace leanops::autograd
