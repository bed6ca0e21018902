#include "ops/bias_add/args.h"
#include "ops/common/private_op.h"
#include "ops/cpu/levels.h"

namespace leanops::ops::bias_add {
namespace {

void on_cpu(const Args& args, const at::Tensor& y) {
  cpu::run(args.job(), y);
}

void backward_on_cpu(const BackwardArgs& args, const at::Tensor& sums) {
  cpu::run(args.job(), sums);
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, CPU, library) {
  implement<Args, on_cpu>(library);
  implement<BackwardArgs, backward_on_cpu>(library);
}

}  // namespace leanops::ops::bias_add
