#pragma once

#include "autograd/function.h"
#include "ops/bias_dropout_add/args.h"

namespace leanops::autograd {

struct BiasDropoutAdd : Function<BiasDropoutAdd, ops::bias_dropout_add::Args> {
  using Saved = ops::bias_dropout_add::BackwardArgs;

  static Saved saved(const Args& args, const at::Tensor& /*y*/) {
    Saved saved{{}, {}, {}, args.mask, args.activation, {}, {}};
    if (static_cast<Activation>(args.activation) != Activation::kNone) {
      saved.x = args.x;
      saved.bias = args.bias;
    }
    return saved;
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& wanted) {
    saved.grad = grads[0];
    saved.x_dtype = wanted[0];
    saved.bias_dtype = wanted[1];
    variable_list results = ops::bias_dropout_add::gradients(saved);
    results.push_back(grads[0]);  // the residual's
    return results;
  }
};

}  // namespace leanops::autograd
