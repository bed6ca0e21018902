#include "autograd/function.h"
#include "ops/bias_dropout_add_norm/args.h"
#include "ops/norm/args.h"

namespace leanops::autograd {

struct LoneNorm : Function<LoneNorm, ops::norm::Args> {
  using Saved = ops::norm::BackwardArgs;

  static Saved saved(const Args& args, const Result& result) {
    return {{}, args.x, std::get<1>(result), args.weight, args.eps, args.weight_offset, {}, {}, {}};
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& wanted) {
    saved.grad = grads[0];
    saved.x_dtype = wanted[0];
    saved.weight_dtype = wanted[1];
    saved.bias_dtype = wanted[2];
    return with_undefined_grads(call(saved), {wanted[0], wanted[1], wanted[2]});
  }
};

struct NormBesideResidual : DirectFunction<NormBesideResidual, ops::norm::BesideArgs, 2> {
  using Saved = ops::bias_dropout_add_norm::BackwardArgs;

  static Saved saved(const Args& args, const Result& result) {
    return {{}, {}, args.x, result[2], or_undefined(args.weight), {}, args.eps, {}, {}, {}, {}, {}, {}};
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& wanted) {
    // To the fused norm, x is a residual to which nothing was added.
    const std::array of_fused{GradDtype(), GradDtype(), wanted[0], wanted[1], wanted[2]};
    const variable_list all = ops::bias_dropout_add_norm::gradients(std::move(saved), grads[0], grads[1], {}, of_fused);
    return {all.begin() + 2, all.end()};
  }
};

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<LoneNorm::Args, LoneNorm::record>(library);
  differentiate<LoneNorm::Saved>(library);
}

}  // namespace leanops::autograd

leanops::ops::norm::BesideArgs::Result leanops::ops::norm::as_one_node(const BesideArgs& args) {
  return autograd::NormBesideResidual::record_if_needed(args);
}
