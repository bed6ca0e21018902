#pragma once

#include "autograd/function.h"
#include "ops/rotary/args.h"

namespace leanops::autograd {

struct Rotary : Function<Rotary, ops::rotary::Args, 2> {
  using Saved = Args;

  static Saved saved(const Args& args, const Result& /*result*/) {
    if (args.cos.requires_grad() || args.sin.requires_grad()) return args;
    return {{}, {}, args.cos, args.sin, args.interleaved, args.transposed};
  }

  static variable_list gradients(const Saved& saved, const variable_list& grads, const Wanted& wanted) {
    variable_list results(4);
    const auto rotate_back = [&](const at::Tensor& first, const at::Tensor& second) {
      return call(Args{first, second, saved.cos, saved.sin, saved.interleaved, !saved.transposed});
    };
    const bool of_query = wanted[0] && grads[0].defined(), of_key = wanted[1] && grads[1].defined();
    if (of_query && of_key) {
      std::tie(results[0], results[1]) = rotate_back(grads[0], grads[1]);
    } else if (of_query || of_key) {
      // The op takes two tensors, and one with no heads costs nothing.
      const at::Tensor& grad = grads[of_key];
      results[of_key] = std::get<0>(rotate_back(grad, grad.dim() > 2 && is_direct(grad) ? grad.slice(-3, 0, 0) : grad));
    }
    if (wanted[2] || wanted[3]) {
      std::tie(results[2], results[3]) = ops::rotary::cos_sin_gradients(saved, grads, wanted[2], wanted[3]);
    }
    return results;
  }
};

}  // namespace leanops::autograd
