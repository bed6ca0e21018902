#include "autograd/function.h"
#include "ops/cross_entropy/args.h"
#include "ops/linear/args.h"

namespace leanops::autograd {

struct CrossEntropy : Function<CrossEntropy, ops::cross_entropy::Args> {
  using Saved = ops::cross_entropy::BackwardArgs;

  static Saved saved(const Args& args, const Result& result) { return {{}, args, std::get<1>(result)}; }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& /*wanted*/) {
    saved.grad = grads[0];
    const auto needs_dispatch = [](const at::Tensor& tensor) { return !is_plain(tensor); };
    const bool is_seen = c10::GradMode::is_enabled() || internals::is_watched() || any_tensor(saved, needs_dispatch);
    const int64_t pitch = is_seen ? 0 : ops::linear::pitch_for_gradient_of(saved.forward.logits);
    return {pitch == 0 ? call(saved) : gradient_with_gaps(saved, pitch)};
  }
};

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<CrossEntropy::Args, CrossEntropy::record>(library);
  differentiate<CrossEntropy::Saved>(library);
}

}  // namespace leanops::autograd
