#include "ops/bias_dropout_add/args.h"
#include "ops/common/private_op.h"
#include "ops/cpu/levels.h"

namespace leanops::ops::bias_dropout_add {
namespace {

void on_cpu(const Args& args, const at::Tensor& y) {
  cpu::run(args.job(), y);
}

void backward_on_cpu(const BackwardArgs& args, const EpilogueGradients& out) {
  cpu::run(args.job(), out);
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, CPU, library) {
  implement<Args, on_cpu>(library);
  implement<BackwardArgs, backward_on_cpu>(library);
}

}  // namespace leanops::ops::bias_dropout_add
