#include "ops/common/private_op.h"
#include "ops/cpu/levels.h"
#include "ops/scaled_dot_product_attention/packed.h"

namespace leanops::ops::attention {
namespace {

void packed_backward_on_cpu(const PackedBackwardArgs& /*args*/, const PackedGradients& out) {
  cpu::run(out.split_args, out.split);
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, CPU, library) {
  implement<Args, cpu::run>(library);
  implement<BackwardArgs, cpu::run>(library);
  implement<PackedBackwardArgs, packed_backward_on_cpu>(library);
}

}  // namespace leanops::ops::attention
