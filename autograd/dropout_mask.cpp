#include "ops/dropout_mask.h"

#include <ATen/functorch/PlumbingHelper.h>
#include <torch/library.h>

namespace leanops::autograd {
namespace {

/// The only vmap rule that leanops needs: every other op's plain definition is ATen calls on this one.
at::Tensor batched(const at::Tensor& key, c10::SymIntArrayRef size, double p, c10::SymIntArrayRef index_map) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
  const auto layer = at::functorch::maybeCurrentDynamicLayer();
  TORCH_CHECK_VALUE(layer, "leanops.dropout_mask: key was made inside vmap, and has escaped from it");
  const auto [keys, batch_dim] = at::functorch::unwrapTensorAtLevel(key, layer->layerId());
  if (!batch_dim) return keyed::dropout_mask(key, size, p, index_map);
  return at::functorch::makeBatched(keyed::dropout_mask(keys.movedim(*batch_dim, 0), size, p, index_map),
                                    std::optional<int64_t>(0), layer->layerId());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  library.impl("_dropout_mask", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
  library.impl("_dropout_mask", c10::DispatchKey::FuncTorchBatched, TORCH_FN(batched));
}

}  // namespace leanops::autograd
