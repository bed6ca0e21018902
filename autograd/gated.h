#pragma once

#include "autograd/function.h"
#include "ops/gated/args.h"

namespace leanops::autograd {

struct Gated : Function<Gated, ops::gated::Args> {
  using Saved = ops::gated::BackwardArgs;

  static Saved saved(const Args& args, const at::Tensor& /*y*/) {
    return {{}, args.gate, args.up, args.mask, args.activation, {}, {}};
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& wanted) {
    saved.grad = grads[0];
    saved.gate_dtype = wanted[0];
    saved.up_dtype = wanted[1];
    return with_undefined_grads(call(saved), {wanted[0], wanted[1]});
  }
};

}  // namespace leanops::autograd
