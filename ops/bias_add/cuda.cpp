#include "ops/bias_add/args.h"
#include "ops/common/private_op.h"
#include "ops/cuda/kernels.h"
#include "ops/vendor/cublas_bias.h"

namespace leanops::ops::bias_add {
namespace {

void on_cuda(const Args& args, const at::Tensor& y) {
  args.cublas ? vendor::cublas_bias_add(y, args.x, args.bias, args.dim) : cuda::run(args.job(), y);
}

void backward_on_cuda(const BackwardArgs& args, const at::Tensor& sums) {
  args.cublas ? vendor::cublas_bias_gradient(sums, args.grad, args.dim) : cuda::run(args.job(), sums);
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, CUDA, library) {
  implement<Args, on_cuda>(library);
  implement<BackwardArgs, backward_on_cuda>(library);
}

}  // namespace leanops::ops::bias_add
