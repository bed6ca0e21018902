#include "ops/bias_dropout_add_norm/args.h"
#include "ops/common/private_op.h"
#include "ops/cuda/kernels.h"

namespace leanops::ops::bias_dropout_add_norm {
namespace {

template <class Job>
void on_cuda(const Job& args, const OutputsOf<Job>& out) {
  cuda::run(with_contiguous_tensors(args).job(), out.rows());
}

void backward_on_cuda(const BackwardArgs& args, const NormGradients& out) {
  cuda::run(with_contiguous_tensors(args).job(), out);
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, CUDA, library) {
  implement<Args, on_cuda<Args>>(library);
  implement<WithCopyArgs, on_cuda<WithCopyArgs>>(library);
  implement<BackwardArgs, backward_on_cuda>(library);
}

}  // namespace leanops::ops::bias_dropout_add_norm
