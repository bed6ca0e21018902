#include "ops/common/private_op.h"
#include "ops/cpu/levels.h"
#include "ops/scaled_dot_product_attention/args.h"

namespace leanops::ops::attention {

TORCH_LIBRARY_IMPL(leanops, CPU, library) {
  implement<Args, cpu::run>(library);
  implement<BackwardArgs, cpu::run>(library);
}

}  // namespace leanops::ops::attention
