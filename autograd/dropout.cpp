#include "ops/dropout.h"

#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "autograd/function.h"

namespace leanops::autograd {

struct Dropout : torch::autograd::Function<Dropout> {
  /// Works in place if it is given somewhere to leave the context that it marks dirty.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const Mask& mask, AutogradContext** dirty) {
    save(context, {}, mask);
    if (!dirty) return below_autograd(keyed::dropout, x, *mask.key, mask.p, mask.index_map);
    *dirty = context;
    context->mark_dirty({x});
    below_autograd(keyed::dropout_, x, *mask.key, mask.p, mask.index_map);
    return x;
  }

  /// Dropout is its own adjoint, which gives derivatives of every order.
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Mask mask = saved_mask(context, context->get_saved_variables(), grads[0]);
    return {keyed::dropout(grads[0], *mask.key, mask.p, mask.index_map), {}, {}};
  }
};

namespace {

at::Tensor recorded_dropout(const at::Tensor& x, const at::Tensor& key, double p, c10::SymIntArrayRef index_map) {
  return Dropout::apply(x, Mask{key, p, index_map.vec()}, nullptr);
}

void recorded_in_place(const at::Tensor& x, const at::Tensor& key, double p, c10::SymIntArrayRef index_map) {
  torch::autograd::check_inplace(x, /*requires_grad=*/true);
  AutogradContext* dirty = nullptr;
  Dropout::apply(x, Mask{key, p, index_map.vec()}, &dirty);
  // The mark has done its work, and compiled autograd refuses a context that still has it. x keeps the context alive.
  dirty->mark_dirty({});
}

/// Tells autograd of the write, so that an op that saved x refuses its backward.
void unrecorded_in_place(const at::Tensor& x, const at::Tensor& key, double p, c10::SymIntArrayRef index_map) {
  keyed::dropout_(x, key, p, index_map);
  torch::autograd::impl::bump_version(x);
}

void count_write(const at::Tensor& x, const at::Tensor& key, double p, c10::SymIntArrayRef index_map) {
  below_autograd(unrecorded_in_place, x, key, p, index_map);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<keyed::dropout, plain::dropout, recorded_dropout>(library, "_dropout");
  differentiate<unrecorded_in_place, plain::dropout_, recorded_in_place>(library, "_dropout_");
  // Inference mode skips the Autograd key.
  library.impl("_dropout_", c10::DispatchKey::ADInplaceOrView, TORCH_FN(count_write));
}

}  // namespace leanops::autograd
