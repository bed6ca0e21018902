#include "ops/common/private_op.h"
#include "ops/cuda/kernels.h"
#include "ops/norm/args.h"

namespace leanops::ops::norm {
namespace {

void on_cuda(const Args& args, const Outputs& out) {
  cuda::run(with_contiguous_tensors(args).job(), out.rows());
}

void backward_on_cuda(const BackwardArgs& args, const NormGradients& out) {
  cuda::run(with_contiguous_tensors(args).job(), out);
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, CUDA, library) {
  implement<Args, on_cuda>(library);
  implement<BackwardArgs, backward_on_cuda>(library);
}

}  // namespace leanops::ops::norm
