#include "ops/common/private_op.h"
#include "ops/cuda/call.h"
#include "ops/dequantize/args.h"
#include "ops/dequantize/cuda/launch.h"

namespace leanops::cuda {

void list_pointers(DequantizeArgs& args, Pointers& list) {
  auto& [packed, levels, scales, scale_levels, group_scales, scale_offset, count, block_bits] = args.weights;
  list(packed, levels, scales, scale_levels, group_scales, scale_offset, args.y);
}

}  // namespace leanops::cuda

namespace leanops::ops::dequantize {
namespace {

void on_cuda(const Args& args, const at::Tensor& y) {
  cuda::Call call(y);
  call.launch(cuda::launch_dequantize, {args.weights(), call.output(y)});
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, CUDA, library) {
  implement<Args, on_cuda>(library);
}

}  // namespace leanops::ops::dequantize
