#include "ops/common/private_op.h"
#include "ops/cpu/levels.h"
#include "ops/dropout_mask/args.h"

namespace leanops::ops::dropout_mask {

TORCH_LIBRARY_IMPL(leanops, CPU, library) {
  implement<Args, cpu::run>(library);
}

}  // namespace leanops::ops::dropout_mask
