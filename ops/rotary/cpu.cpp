#include "ops/common/private_op.h"
#include "ops/cpu/levels.h"
#include "ops/rotary/args.h"

namespace leanops::ops::rotary {
namespace {

void on_cpu(const Args& args, const Args::Result& out) {
  run_on_rows(args, out, cpu::run);
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, CPU, library) {
  implement<Args, on_cpu>(library);
}

}  // namespace leanops::ops::rotary
