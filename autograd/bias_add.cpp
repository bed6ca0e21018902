#include "autograd/function.h"
#include "ops/bias_add/args.h"

namespace leanops::autograd {

struct BiasAdd : Function<BiasAdd, ops::bias_add::Args> {
  using Saved = ops::bias_add::BackwardArgs;

  static Saved saved(const Args& args, const at::Tensor& /*y*/) {
    return {{}, args.dim, args.bias.scalar_type(), args.cublas};
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& wanted) {
    saved.grad = grads[0];
    return {grads[0], wanted[1] ? call(saved) : at::Tensor()};
  }
};

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<BiasAdd::Args, BiasAdd::record>(library);
  differentiate<BiasAdd::Saved>(library);
}

}  // namespace leanops::autograd
