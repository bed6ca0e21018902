#include "ops/common/private_op.h"
#include "ops/scaled_dot_product_attention/blockwise.h"

namespace leanops::ops::attention {

TORCH_LIBRARY_IMPL(leanops, CUDA, library) {
  implement<Args, blockwise_forward>(library);
  implement<BackwardArgs, blockwise_backward>(library);
}

}  // namespace leanops::ops::attention
