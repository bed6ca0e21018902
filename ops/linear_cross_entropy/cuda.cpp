#include "ops/common/private_op.h"
#include "ops/cuda/call.h"
#include "ops/linear_cross_entropy/args.h"
#include "ops/linear_cross_entropy/cuda/launch.h"

namespace leanops::ops::linear_cross_entropy {

void rescale_on_cuda(const at::Tensor& gradient, const at::Tensor& upstream, at::Tensor& out) {
  if (gradient.numel() == 0) return;
  cuda::Call call(gradient);
  const cuda::Buffer from = call.input(gradient), to = call.output(out);
  call.has_rows_of(gradient.numel());
  call.launch([&](const cuda::Launch& launch) {
    cuda::launch_rescale(from, to, gradient.numel(), upstream.const_data_ptr(), launch);
  });
}

TORCH_LIBRARY_IMPL(leanops, CUDA, library) {
  register_at<Args, loss_in_slices>(library);
  register_at<GradientArgs, gradients_in_slices>(library);
}

}  // namespace leanops::ops::linear_cross_entropy
