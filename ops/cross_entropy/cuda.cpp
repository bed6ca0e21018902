#include "ops/common/private_op.h"
#include "ops/common/rows.h"
#include "ops/cross_entropy/args.h"
#include "ops/cross_entropy/cuda/launch.h"
#include "ops/cuda/call.h"

namespace leanops::ops::cross_entropy {
namespace {

cuda::RowStrides strides_of(const at::Tensor& tensor, int64_t inner_dim) {
  return {stride_at(tensor, inner_dim - 1), stride_at(tensor, inner_dim)};
}

cuda::LossArgs loss_args(cuda::Call& call, const Args& rows, const at::Tensor& softmax_stats) {
  const Options& options = rows.options;
  return {call.elements(rows.logits),
          rows.target.const_data_ptr<int64_t>(),
          call.elements(softmax_stats).data,
          strides_of(rows.logits, -2),
          strides_of(rows.target, -1),
          cuda::Divisor(size_at(rows.target, -1)),
          rows.target.numel(),
          rows.logits.size(-1),
          options.ignore_index,
          options.label_smoothing,
          static_cast<float>(options.label_smoothing),
          options.transforms(),
          math::LogitTransform<double>::of(options.scale, options.softcap),
          math::LogitTransform<float>::of(options.scale, options.softcap)};
}

}  // namespace

void forward_on_cuda(const Args& args, const Outputs& out) {
  cuda::Call call(args.logits);
  const Args rows = args.as_rows();
  const cuda::LossArgs loss = loss_args(call, rows, out.softmax_stats);
  const cuda::Buffer copy = call.output(out.copy);
  const int64_t reduction = args.options.reduction;
  call.launch([&](const cuda::Launch& launch) {
    cuda::launch_loss(loss, copy, out.loss.mutable_data_ptr(), reduction != kNone, reduction == kMean, launch);
  });
}

void backward_on_cuda(const BackwardArgs& args, const at::Tensor& grad_logits) {
  cuda::Call call(grad_logits);
  const BackwardArgs rows = args.as_rows();
  const cuda::LossGradientArgs gradient{loss_args(call, rows.forward, rows.softmax_stats), rows.grad.const_data_ptr(),
                                        strides_of(rows.grad, -1), call.output(grad_logits),
                                        row_stride_of(grad_logits)};
  call.launch([&](const cuda::Launch& launch) { cuda::launch_loss_gradient(gradient, launch); });
}

TORCH_LIBRARY_IMPL(leanops, CUDA, library) {
  implement<Args, forward_on_cuda>(library);
  implement<BackwardArgs, backward_on_cuda>(library);
}

}  // namespace leanops::ops::cross_entropy
