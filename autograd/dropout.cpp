#include "autograd/function.h"
#include "ops/dropout/args.h"

namespace leanops::autograd {

/// Dropout is its own adjoint, which gives derivatives of every order.
struct Dropout : Function<Dropout, ops::dropout::Args> {
  using Saved = Args;

  static Saved saved(const Args& args, const at::Tensor& /*y*/) { return {{}, args.mask}; }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& /*wanted*/) {
    saved.x = grads[0];
    return {call(saved)};
  }
};

/// It has no result for the base to record, but marks its input instead.
struct DropoutInPlace : torch::autograd::Function<DropoutInPlace> {
  using Args = ops::dropout::InPlaceArgs;

  static void record(const Args& args) {
    internals::check_write_is_differentiable(args.x);
    AutogradContext* dirty = nullptr;
    apply(args.x, &args, &dirty);
    // The mark has done its work, and compiled autograd refuses a context that still has it. x keeps the context alive.
    dirty->mark_dirty({});
  }

  static void unrecorded(const Args& args) {
    call_below_autograd(args);
    internals::count_write(args.x);
  }

  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const Args* args, AutogradContext** dirty) {
    call_below_autograd(*args);
    save(context, Dropout::saved(*args, x));
    context->mark_dirty({x});
    *dirty = context;
    return x;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {Dropout::gradients(restore<Dropout::Saved>(context, grads[0]), grads, {})[0], {}, {}};
  }
};

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<Dropout::Args, Dropout::record>(library);
  differentiate<DropoutInPlace::Args, DropoutInPlace::record, DropoutInPlace::unrecorded>(library);
  // Inference mode skips the Autograd key.
  register_at<DropoutInPlace::Args, DropoutInPlace::unrecorded>(library, c10::DispatchKey::ADInplaceOrView);
}

}  // namespace leanops::autograd
