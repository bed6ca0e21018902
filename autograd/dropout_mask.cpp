#include "ops/common/private_op.h"
#include "ops/common/torch_internals.h"
#include "ops/dropout_mask/args.h"

namespace leanops::autograd {
namespace {

/// The only vmap rule that leanops needs: every other op's definition is ATen calls on this one.
at::Tensor batched_mask(const ops::dropout_mask::Args& args) {
  const OptionalTensor masks = internals::map_over_batch(args.key, [&](const at::Tensor& keys) {
    return call(ops::dropout_mask::Args{keys, args.size, args.p, args.index_map, args.rows});
  });
  TORCH_CHECK_VALUE(masks, "leanops.dropout_mask: key was made inside vmap, and has escaped from it");
  return *masks;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  library.impl("_dropout_mask", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
  register_at<ops::dropout_mask::Args, batched_mask>(library, c10::DispatchKey::FuncTorchBatched);
}

}  // namespace leanops::autograd
