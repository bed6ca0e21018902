#include "ops/bias_dropout_add_norm/args.h"
#include "ops/bias_dropout_add_norm/cuda/launch.h"
#include "ops/common/private_op.h"
#include "ops/cuda/call.h"

namespace leanops::ops::bias_dropout_add_norm {
namespace {

cuda::NormArgs shared_args(cuda::Call& call, const at::Tensor& total, const at::Tensor& weight,
                           const at::Tensor& statistics, const Mask& mask) {
  const int64_t width = total.size(-1);
  call.has_rows_of(width);
  return {call.input(total),
          call.input(weight),
          call.elements(statistics).data,
          total.numel() / width,
          width,
          statistics.size(0) == 2,
          mask.drops(),
          call.mask(mask, MemoryOrder(total).walk(mask))};
}

void on_cuda(const Args& given, const Outputs& out) {
  const Args args = with_contiguous_tensors(given);
  cuda::Call call(out.statistics);
  const cuda::NormForwardArgs kernel_args{
      shared_args(call, out.total.rows(), args.norm_weight, out.statistics, args.total.mask),
      call.input(args.total.x),
      call.input(or_undefined(args.total.bias)),
      call.input(or_undefined(args.total.residual)),
      call.input(or_undefined(args.norm_bias)),
      call.output(out.normed.rows()),
      args.eps};
  call.launch([&](const cuda::Launch& launch) { cuda::launch_norm(kernel_args, launch); });
}

void backward_on_cuda(const BackwardArgs& given, const Gradients& out) {
  const BackwardArgs args = with_contiguous_tensors(given);
  cuda::Call call(args.total);
  const cuda::NormBackwardArgs kernel_args{
      shared_args(call, args.total, args.norm_weight, args.statistics, args.mask),
      call.input(args.grad_normed),
      call.input(or_undefined(args.grad_total)),
      call.output(out.x),
      call.output(out.residual),
      {call.elements(out.bias), call.elements(out.norm_weight), call.elements(out.norm_bias)}};
  call.launch([&](const cuda::Launch& launch) { cuda::launch_norm_backward(kernel_args, launch); });
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, CUDA, library) {
  implement<Args, on_cuda>(library);
  implement<BackwardArgs, backward_on_cuda>(library);
}

}  // namespace leanops::ops::bias_dropout_add_norm
