#include "ops/bias_dropout_add_norm/args.h"
#include "ops/common/private_op.h"
#include "ops/cpu/levels.h"

namespace leanops::ops::bias_dropout_add_norm {
namespace {

template <class Job>
void on_cpu(const Job& args, const OutputsOf<Job>& out) {
  cpu::run(with_contiguous_tensors(args).job(), out.rows());
}

void backward_on_cpu(const BackwardArgs& args, const NormGradients& out) {
  cpu::run(with_contiguous_tensors(args).job(), out);
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, CPU, library) {
  implement<Args, on_cpu<Args>>(library);
  implement<WithCopyArgs, on_cpu<WithCopyArgs>>(library);
  implement<BackwardArgs, backward_on_cpu>(library);
}

}  // namespace leanops::ops::bias_dropout_add_norm
