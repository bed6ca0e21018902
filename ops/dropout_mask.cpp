#include "ops/dropout_mask.h"

#include <ATen/ops/empty.h>
#include <leanops/dropout_mask.h>

#include "ops/backend.h"
#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/new_key.h"
#include "ops/tracing.h"

namespace leanops {
namespace {

at::Tensor public_dropout_mask(c10::SymIntArrayRef size, double p, const at::Tensor& key, at::IntArrayRef shared_dims,
                               at::OptionalSymIntArrayRef global_size, at::OptionalSymIntArrayRef global_offset) {
  constexpr const char* op = "dropout_mask";
  for (const auto& length : size) LEANOPS_CHECK_VALUE(length >= 0, op, "size must not be negative, but got ", size);
  check_probability(op, p);
  check_key(op, key);
  const std::vector<c10::SymInt> index_map = index_map_of(op, size, {shared_dims, global_size, global_offset});
  if (size.empty() && is_fx_tracing()) return keyed::dropout_mask(key, {1}, p, {1, 0}).squeeze(0);
  return keyed::dropout_mask(key, size, p, index_map);
}

at::Tensor dropout_mask_kernel(const at::Tensor& key, c10::SymIntArrayRef size, double p,
                               c10::SymIntArrayRef index_map) {
  std::vector<c10::SymInt> shape(key.sym_sizes().begin(), key.sym_sizes().end() - 1);
  shape.insert(shape.end(), size.begin(), size.end());
  at::Tensor kept = at::empty_symint(shape, key.options().dtype(at::kBool));
  if (const Backend* backend = backend_for(kept)) {
    std::vector<c10::SymInt> per_key{-1};
    per_key.insert(per_key.end(), size.begin(), size.end());
    backend->mask(kept.view_symint(per_key), {key.contiguous().view({-1, 2}), p, index_map.vec()});
  }
  return kept;
}

at::Tensor by_way_of_cpu(const at::Tensor& key, c10::SymIntArrayRef size, double p, c10::SymIntArrayRef index_map) {
  return keyed::dropout_mask(key.cpu(), size, p, index_map).to(key.device());
}

}  // namespace

at::Tensor keyed::dropout_mask(const at::Tensor& key, c10::SymIntArrayRef size, double p,
                               c10::SymIntArrayRef index_map) {
  static const auto op = find_op<decltype(dropout_mask_kernel)>("leanops::_dropout_mask");
  return op.call(key, size, p, index_map);
}

at::Tensor dropout_mask(at::IntArrayRef size, double p, const at::Tensor& key, const DropoutMaskOptions& options) {
  static const auto op = find_op<decltype(public_dropout_mask)>("leanops::dropout_mask");
  return op.call(c10::fromIntArrayRefSlow(size), p, key, options.shared_dims(), if_given(options.global_size()),
                 if_given(options.global_offset()));
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_composite(library,
                   torch::schema("dropout_mask(SymInt[] size, float p, Tensor key, *, int[] shared_dims=[], "
                                 "SymInt[]? global_size=None, SymInt[]? global_offset=None) -> Tensor"),
                   TORCH_FN(public_dropout_mask));
  define_kernel(library, "_dropout_mask(Tensor key, SymInt[] size, float p, SymInt[] index_map) -> Tensor",
                TORCH_FN(dropout_mask_kernel), TORCH_FN(by_way_of_cpu));
}

}  // namespace leanops
