#include "autograd/function.h"
#include "ops/bias_dropout_add_norm/args.h"

namespace leanops::autograd {

struct BiasDropoutAddNorm : Function<BiasDropoutAddNorm, ops::bias_dropout_add_norm::Args, 2> {
  using Saved = ops::bias_dropout_add_norm::BackwardArgs;

  static Saved saved(const Args& args, const Result& result) {
    Saved saved{};
    std::tie(std::ignore, saved.total, saved.statistics) = result;
    saved.norm_weight = args.norm_weight;
    saved.mask = args.total.mask;
    saved.eps = args.eps;
    return saved;
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& wanted) {
    const WantedAs x = wanted[0], bias = wanted[1], residual = wanted[2];
    if (!grads[0].defined()) {
      variable_list results = ops::bias_dropout_add::gradients({grads[1], {}, {}, saved.mask, 0, x, bias});
      results.push_back(grads[1]);
      return results;
    }
    // With nothing dropped, x and the residual have one gradient, which is written once.
    const bool shared = !saved.mask.drops() && x && x == residual;
    saved.grad_normed = grads[0];
    saved.grad_total = if_defined(grads[1]);
    saved.x_dtype = x;
    saved.bias_dtype = bias;
    saved.residual_dtype = shared ? std::nullopt : residual;
    saved.norm_weight_dtype = wanted[3];
    saved.norm_bias_dtype = wanted[4];
    variable_list results = with_gaps(call(saved), {x, bias, saved.residual_dtype, wanted[3], wanted[4]});
    if (shared) results[2] = results[0];
    return results;
  }
};

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<BiasDropoutAddNorm::Args, BiasDropoutAddNorm::record>(library);
  differentiate<BiasDropoutAddNorm::Saved>(library);
}

}  // namespace leanops::autograd
