#include "autograd/function.h"
#include "ops/cross_entropy/args.h"
#include "ops/linear/args.h"

namespace leanops::autograd {

struct CrossEntropy : Function<CrossEntropy, ops::cross_entropy::Args> {
  using BackwardArgs = ops::cross_entropy::BackwardArgs;

  struct Saved : BackwardArgs {
    int64_t pitch;  // at which the head wants the gradient's rows, or 0 for a dense one

    auto fields() { return std::tuple_cat(BackwardArgs::fields(), std::tie(pitch)); }
  };

  static Saved saved(const Args& args, const Result& result) {
    const BackwardArgs backward{{}, args, std::get<1>(result)};
    return {backward, ops::linear::pitch_for_gradient_of(args.logits)};
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& /*wanted*/) {
    saved.grad = grads[0];
    const auto needs_dispatch = [](const at::Tensor& tensor) { return !is_plain(tensor); };
    const bool is_seen = c10::GradMode::is_enabled() || internals::is_watched() || any_tensor(saved, needs_dispatch);
    return {saved.pitch == 0 || is_seen ? call<BackwardArgs>(saved) : gradient_with_gaps(saved, saved.pitch)};
  }
};

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<CrossEntropy::Args, CrossEntropy::record>(library);
  differentiate<CrossEntropy::BackwardArgs>(library);
}

}  // namespace leanops::autograd
