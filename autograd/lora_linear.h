#pragma once

#include "autograd/function.h"
#include "ops/lora_linear/args.h"

namespace leanops::autograd {

struct LoraLinear : DirectFunction<LoraLinear, ops::lora_linear::Args, 6> {
  using Saved = ops::lora_linear::Saved;

  static Saved saved(const Args& args, const Result& result) { return Saved::of(args, result); }

  static ops::lora_linear::BackwardArgs backward_args(const Saved& saved, at::TensorList grads,
                                                      c10::ArrayRef<GradDtype> wanted) {
    return {saved,
            grads[0],
            grads[1],
            grads[saved.ran_kernels ? 4 : 5],
            {grads[2], grads[3]},
            {wanted[0], wanted[1], wanted[2], wanted[3], wanted[4], wanted[5]}};
  }

  static variable_list listed(const ops::lora_linear::Gradients& gradients) {
    const auto& [x, weight, bias, base, down, up] = gradients;
    return {x, weight, bias, base, down, up};
  }

  static variable_list gradients(const Saved& saved, const variable_list& grads, const Wanted& wanted) {
    return listed(ops::lora_linear::gradients_together(backward_args(saved, grads, wanted))[0]);
  }
};

}  // namespace leanops::autograd
