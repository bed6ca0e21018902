#include "ops/packing/take_rows.h"

#include "autograd/function.h"

namespace leanops::autograd {

/// Nobody writes the tables, so they are not saved as tensors: a checkpoint would recompute its whole block for them.
struct TakeRows : torch::autograd::Function<TakeRows> {
  using Args = ops::packing::Args;

  static at::Tensor record(const Args& args) { return apply(args.x, &args); }

  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*x*/, const Args* args) {
    context->saved_data = {{"rows", args->rows}, {"inverse", args->inverse}, {"checks", args->checks_gradient}};
    context->set_materialize_grads(false);
    return call_below_autograd(*args);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    if (!grads[0].defined()) return {{}, {}};
    auto& data = context->saved_data;
    const Args args{{}, data["rows"].toTensor(), data["inverse"].toTensor(), data["checks"].toBool()};
    return {args.gradient(grads[0]), {}};
  }
};

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<TakeRows::Args, TakeRows::record>(library);
}

}  // namespace leanops::autograd
