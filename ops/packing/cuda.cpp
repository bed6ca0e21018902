#include <ATen/cuda/CUDAEvent.h>
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>

#include "ops/common/private_op.h"
#include "ops/cuda/call.h"
#include "ops/packing/cuda/launch.h"
#include "ops/packing/skipped_gradient.h"
#include "ops/packing/take_rows.h"

namespace leanops::cuda {

void list_pointers(TakeRowsArgs& args, Pointers& list) {
  list(args.from.data, args.from.table, args.to);
}

void list_pointers(SkippedGradientArgs& args, Pointers& list) {
  list(args.grad.data, args.grad.table, args.overflow);
}

}  // namespace leanops::cuda

namespace leanops::ops::packing {
namespace {

void on_cuda(const Args& args, const at::Tensor& y) {
  const at::Tensor x = args.x.contiguous();
  const cuda::TableRows from{x.const_data_ptr(), args.rows.const_data_ptr<int32_t>(), args.rows.numel(),
                             args.row_bytes()};
  cuda::Call(y).launch(cuda::launch_take_rows, {from, args.inverse.numel(), y.mutable_data_ptr()});
}

/// A flag in pinned memory, which a kernel may set. Waiting for that kernel alone leaves later ones to keep the GPU
/// busy.
class PendingCheck {
 public:
  PendingCheck() { *flag() = 0; }
  PendingCheck(const PendingCheck&) = delete;
  PendingCheck& operator=(const PendingCheck&) = delete;
  // Backward may have ended in another error, and the memory must outlive the kernel.
  ~PendingCheck() {
    if (launched_.isCreated()) C10_CUDA_CHECK_WARN(cudaEventSynchronize(launched_));
  }

  int32_t* flag() const { return memory_.mutable_data_ptr<int32_t>(); }
  void note_launch() { launched_.record(); }

  void finish() const {
    launched_.synchronize();
    if (*flag() != 0) refuse_skipped_gradient();
  }

 private:
  at::Tensor memory_ = at::empty({1}, at::TensorOptions(at::kInt).pinned_memory(true));
  at::cuda::CUDAEvent launched_;
};

/// A replay calls this too, and so gets a flag of its own.
void launch_and_watch(const cuda::SkippedGradientArgs& args, const cuda::Launch& launch) {
  const at::RecordFunctionGuard unrecorded(false);
  const auto check = std::make_shared<PendingCheck>();
  void* flag = nullptr;
  C10_CUDA_CHECK(cudaHostGetDevicePointer(&flag, check->flag(), 0));
  cuda::launch_check_skipped(args, static_cast<int32_t*>(flag), launch);
  check->note_launch();
  if (!internals::is_inside_backward()) return check->finish();
  torch::autograd::Engine::get_default_engine().queue_callback([check] { check->finish(); });
}

}  // namespace

void check_on_cuda(const at::Tensor& grad, const at::Tensor& packed_rows, const at::Tensor& packed_grad) {
  const cuda::TableRows rows{grad.const_data_ptr(), packed_rows.const_data_ptr<int32_t>(), packed_rows.numel(),
                             static_cast<int64_t>(grad.nbytes()) / packed_rows.numel()};
  cuda::Call(grad).launch(launch_and_watch, {rows, cuda::dtype_of(grad), packed_grad.mutable_data_ptr()});
}

TORCH_LIBRARY_IMPL(leanops, CUDA, library) {
  implement<Args, on_cuda>(library);
}

}  // namespace leanops::ops::packing
