#include "ops/common/private_op.h"
#include "ops/cpu/levels.h"
#include "ops/norm/args.h"

namespace leanops::ops::norm {
namespace {

void on_cpu(const Args& args, const Outputs& out) {
  cpu::run(with_contiguous_tensors(args).job(), out.rows());
}

void backward_on_cpu(const BackwardArgs& args, const NormGradients& out) {
  cpu::run(with_contiguous_tensors(args).job(), out);
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, CPU, library) {
  implement<Args, on_cpu>(library);
  implement<BackwardArgs, backward_on_cpu>(library);
}

}  // namespace leanops::ops::norm
