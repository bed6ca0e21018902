#include "ops/bias_dropout_add_norm/args.h"
#include "ops/common/private_op.h"
#include "ops/cpu/levels.h"

namespace leanops::ops::bias_dropout_add_norm {

TORCH_LIBRARY_IMPL(leanops, CPU, library) {
  implement<Args, cpu::run>(library);
  implement<BackwardArgs, cpu::run>(library);
}

}  // namespace leanops::ops::bias_dropout_add_norm
