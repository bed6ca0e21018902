#pragma once

#include "autograd/function.h"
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

}  // namespace leanops::autograd
