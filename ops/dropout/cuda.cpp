#include "ops/common/private_op.h"
#include "ops/cuda/kernels.h"
#include "ops/dropout/args.h"

namespace leanops::ops::dropout {
namespace {

void on_cuda(const Args& args, const at::Tensor& y) {
  cuda::run(args.job(), y);
}

void in_place_on_cuda(const InPlaceArgs& args, const Overwrite& out) {
  cuda::run(args.job(), out.y);
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, CUDA, library) {
  implement<Args, on_cuda>(library);
  implement<InPlaceArgs, in_place_on_cuda>(library);
}

}  // namespace leanops::ops::dropout
