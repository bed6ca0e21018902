#include "ops/cuda/call.h"
#include "ops/cuda/kernels.h"
#include "ops/norm/cuda/launch.h"

namespace leanops::cuda {
namespace {

NormArgs norm_args(Call& call, const at::Tensor& total, const NormScale& scale, const at::Tensor& rstd_mean,
                   const Mask& mask, bool is_lone) {
  const int64_t width = total.size(-1);
  call.has_rows_of(width);
  return {call.input(total),
          call.input(scale.weight),
          call.elements(rstd_mean).data,
          total.numel() / width,
          width,
          rstd_mean.size(0) == 2,
          mask.drops(),
          is_lone,
          call.mask(mask, MemoryOrder(total).walk(mask)),
          scale.addend()};
}

}  // namespace

void list_pointers(NormForwardArgs& args, Pointers& list) {
  list(args.total, args.weight, args.rstd_mean, args.mask);
  list(args.x, args.bias, args.residual, args.norm_bias, args.normed, args.copy);
}

void list_pointers(NormBackwardArgs& args, Pointers& list) {
  list(args.total, args.weight, args.rstd_mean, args.mask);
  list(args.grad_normed, args.grad_copy, args.grad_total, args.grad_x, args.grad_residual, args.sums);
}

void run(const Norm& job, const NormRows& out) {
  Call call(out.rstd_mean);
  const bool is_lone = !out.total.defined();
  const NormForwardArgs args{
      norm_args(call, is_lone ? job.sum.x : out.total, job.scale, out.rstd_mean, job.sum.mask, is_lone),
      call.input(job.sum.x),
      call.input(job.sum.bias),
      call.input(job.sum.residual),
      call.input(job.bias),
      call.output(out.normed),
      call.output(out.copy),
      job.eps};
  call.launch(launch_norm, args);
}

void run(const NormBackward& job, const NormGradients& out) {
  Call call(job.total);
  const bool is_lone = !job.mask.drops() && !job.grad_total.defined() && !out.bias.defined() && !out.residual.defined();
  const NormBackwardArgs args{norm_args(call, job.total, job.scale, job.rstd_mean, job.mask, is_lone),
                              call.input(job.grad_normed),
                              call.input(job.grad_copy),
                              call.input(job.grad_total),
                              call.output(out.x),
                              call.output(out.residual),
                              {call.elements(out.bias), call.elements(out.norm_weight), call.elements(out.norm_bias)}};
  call.launch(launch_norm_backward, args);
}

}  // namespace leanops::cuda
