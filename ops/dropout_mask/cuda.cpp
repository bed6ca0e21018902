#include "ops/common/private_op.h"
#include "ops/cuda/call.h"
#include "ops/dropout_mask/args.h"
#include "ops/dropout_mask/cuda/launch.h"

namespace leanops::ops::dropout_mask {
namespace {

void on_cuda(const Args& args, const at::Tensor& kept) {
  cuda::Call call(kept);
  const Mask mask = args.mask();
  const cuda::MaskArgs rule = call.mask(mask, MemoryOrder(args.sizes()).walk(mask));
  call.launch([&](const cuda::Launch& launch) {
    cuda::launch_dropout_mask(kept.mutable_data_ptr<bool>(), args.keys(), kept.numel() / args.keys(), rule,
                              launch.stream);
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, CUDA, library) {
  implement<Args, on_cuda>(library);
}

}  // namespace leanops::ops::dropout_mask
