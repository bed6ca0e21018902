#include "autograd/function.h"
#include "ops/bias_dropout_add_norm/args.h"

namespace leanops::autograd {

struct BiasDropoutAddNorm : Function<BiasDropoutAddNorm, ops::bias_dropout_add_norm::Args, 2> {
  using Saved = ops::bias_dropout_add_norm::BackwardArgs;

  static Saved saved(const Args& args, const Result& result) {
    return Saved::after(args, std::get<1>(result), std::get<2>(result));
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& wanted) {
    return ops::bias_dropout_add_norm::gradients(std::move(saved), grads[0], grads[1], {}, wanted);
  }
};

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<BiasDropoutAddNorm::Args, BiasDropoutAddNorm::record>(library);
  differentiate<BiasDropoutAddNorm::Saved>(library);
}

}  // namespace leanops::autograd
