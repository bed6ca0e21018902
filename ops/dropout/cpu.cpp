#include "ops/common/private_op.h"
#include "ops/cpu/levels.h"
#include "ops/dropout/args.h"

namespace leanops::ops::dropout {
namespace {

void on_cpu(const Args& args, const at::Tensor& y) {
  cpu::run(args.job(), y);
}

void in_place_on_cpu(const InPlaceArgs& args, const Overwrite& out) {
  cpu::run(args.job(), out.y);
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, CPU, library) {
  implement<Args, on_cpu>(library);
  implement<InPlaceArgs, in_place_on_cpu>(library);
}

}  // namespace leanops::ops::dropout
