#include "ops/cuda/call.h"
#include "ops/gated/cuda/launch.h"
#include "ops/gated/implement.h"

namespace leanops::cuda {

void list_pointers(GatedArgs& args, Pointers& list) {
  list(args.first, args.second, args.grad, args.gate, args.up, args.mask);
}

}  // namespace leanops::cuda

namespace leanops::ops::gated {
namespace {

void on_cuda(const Job& job, const Targets& out) {
  cuda::Call call(job.gate);
  const MemoryOrder order = out.order();
  const int64_t half_width = out.are_halves ? job.gate.size(-1) : 0;
  call.has_rows_of(job.gate.numel());
  call.has_rows_of(half_width);
  const cuda::GatedArgs args{call.output(out.first),
                             call.output(out.second),
                             job.gate.numel(),
                             half_width,
                             call.operand(job.grad, order),
                             call.operand(job.gate, order),
                             call.operand(job.up, order),
                             job.activation,
                             job.mask.drops(),
                             call.mask(job.mask, order.walk(job.mask))};
  call.launch(cuda::launch_gated, args);
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, CUDA, library) {
  Kernels<on_cuda>::add_to(library);
}

}  // namespace leanops::ops::gated
