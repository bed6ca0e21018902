#include "ops/bias_dropout_add/args.h"
#include "ops/common/private_op.h"
#include "ops/cuda/kernels.h"

namespace leanops::ops::bias_dropout_add {
namespace {

void on_cuda(const Args& args, const at::Tensor& y) {
  cuda::run(args.job(), y);
}

void backward_on_cuda(const BackwardArgs& args, const EpilogueGradients& out) {
  cuda::run(args.job(), out);
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, CUDA, library) {
  implement<Args, on_cuda>(library);
  implement<BackwardArgs, backward_on_cuda>(library);
}

}  // namespace leanops::ops::bias_dropout_add
