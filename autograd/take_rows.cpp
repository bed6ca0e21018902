#include "ops/packing/take_rows.h"

#include "autograd/function.h"
#include "ops/packing/skipped_gradient.h"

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
    const at::Tensor grad = grads[0].contiguous(), rows = context->saved_data["rows"].toTensor();
    const at::Tensor result = call(Args{grad, context->saved_data["inverse"].toTensor(), rows, false});
    if (context->saved_data["checks"].toBool() && is_direct(grad) && internals::holder_of_memory(grad)) {
      ops::packing::check_skipped_gradient(grad, rows, result);
    }
    return {result, {}};
  }
};

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<TakeRows::Args, TakeRows::record>(library);
}

}  // namespace leanops::autograd
