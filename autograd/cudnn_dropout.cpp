#include "ops/cudnn_dropout.h"

#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "torchscript/classes.h"

namespace leanops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

void save_mask(AutogradContext* context, double p, const at::Tensor& mask, at::OptionalSymIntArrayRef stride) {
  context->save_for_backward({mask});
  context->saved_data["p"] = p;
  context->saved_data["stride"] = stride ? c10::IValue(*stride) : c10::IValue();
  context->set_materialize_grads(false);
}

at::Tensor replay_saved_mask(AutogradContext* context, const at::Tensor& grad) {
  if (!grad.defined()) return {};
  const c10::IValue& saved_stride = context->saved_data["stride"];
  const auto stride = saved_stride.isNone() ? std::nullopt : std::optional(saved_stride.toSymIntVector());
  return cudnn_dropout_replay(grad, context->saved_data["p"].toDouble(), context->get_saved_variables()[0],
                              stride ? at::OptionalSymIntArrayRef(*stride) : std::nullopt);
}

struct CudnnDropout : torch::autograd::Function<CudnnDropout> {
  template <class SeedOrState>
  static variable_list forward(AutogradContext* context, const at::Tensor& x, double p, const SeedOrState& source) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [y, reserve] = cudnn_dropout_forward(x, p, source);
    save_mask(context, p, reserve, y.sym_strides());
    return {y, reserve};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {replay_saved_mask(context, grads[0]), {}, {}};
  }
};

struct CudnnDropoutReplay : torch::autograd::Function<CudnnDropoutReplay> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, double p, const at::Tensor& mask,
                            at::OptionalSymIntArrayRef stride) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    save_mask(context, p, mask, stride);
    return cudnn_dropout_replay(x, p, mask, stride);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {replay_saved_mask(context, grads[0]), {}, {}, {}};
  }
};

template <class SeedOrState>
DroppedAndReserve forward(const at::Tensor& x, double p, const SeedOrState& source) {
  const variable_list outputs = CudnnDropout::apply(x, p, source);
  return {outputs[0], outputs[1]};
}

at::Tensor replay(const at::Tensor& x, double p, const at::Tensor& mask, at::OptionalSymIntArrayRef stride) {
  return CudnnDropoutReplay::apply(x, p, mask, stride);
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, Autograd, library) {
  register_classes();
  library.impl("_cudnn_dropout_with_seed", TORCH_FN(forward<at::Tensor>));
  library.impl("_cudnn_dropout_with_state", TORCH_FN(forward<c10::intrusive_ptr<CudnnDropoutState>>));
  library.impl("_cudnn_dropout_replay", TORCH_FN(replay));
}

}  // namespace leanops
