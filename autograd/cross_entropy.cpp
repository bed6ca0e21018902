#include "autograd/function.h"
#include "ops/cross_entropy/args.h"

namespace leanops::autograd {

struct CrossEntropy : Function<CrossEntropy, ops::cross_entropy::Args> {
  using Saved = ops::cross_entropy::BackwardArgs;

  static Saved saved(const Args& args, const Result& result) { return {{}, args, std::get<1>(result)}; }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& /*wanted*/) {
    saved.grad = grads[0];
    return {call(saved)};
  }
};

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<CrossEntropy::Args, CrossEntropy::record>(library);
  differentiate<CrossEntropy::Saved>(library);
}

}  // namespace leanops::autograd
