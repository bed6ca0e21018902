#include "ops/common/private_op.h"
#include "ops/cuda/kernels.h"
#include "ops/value/args.h"

namespace leanops::ops::value {
namespace {

/// torch's copy of a broadcast takes up to twice as long as an epilogue with no stages.
void on_cuda(const Args& args, const at::Tensor& y) {
  cuda::run(Epilogue{args.repeated(), {}, {}, {}}, y);
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, CUDA, library) {
  implement<Args, on_cuda>(library);
}

}  // namespace leanops::ops::value
