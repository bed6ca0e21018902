#include "ops/transformer_layer/masks.h"

#include "ops/common/checks.h"
#include "ops/common/torch_internals.h"
#include "ops/scaled_dot_product_attention/packed.h"

namespace leanops::ops::transformer_layer {
namespace {

void check_mask(const char* op, const char* name, const at::Tensor& mask, c10::SymIntArrayRef shape,
                const at::Tensor& x) {
  check_supported(op, name, mask);
  ReferenceOperand(op, "the input", x).check_same_device(name, mask);
  LEANOPS_CHECK_VALUE(mask.sym_sizes() == shape, op, name, " must have shape ", shape, ", but got ", mask.sym_sizes());
  LEANOPS_CHECK_TYPE(mask.scalar_type() == at::kBool || mask.is_floating_point(), op, name,
                     " must be bool or floating, but got ", dtype_name(mask.scalar_type()));
}

/// A bool mask stays one, so that the tiles it hides are skipped.
at::Tensor as_ours(const at::Tensor& mask, at::ScalarType dtype) {
  return mask.is_floating_point() ? mask.to(dtype) : mask.logical_not();
}

}  // namespace

Masks masks_of(const Layer& layer, const Attention& attention, const at::Tensor& x, const at::Tensor& source) {
  LEANOPS_CHECK_VALUE(attention.mask || !attention.is_causal, layer.name,
                      "is_causal is a hint about attn_mask, but got no attn_mask");
  // Like torch, it takes the hint only where there is no padding, and then does not look at the mask.
  if (attention.is_causal && !attention.padding) return {{}, {}, true};
  const attention::HeadLayout layout{attention.heads, layer.batch_first};
  const c10::SymInt batch = layout.batch_of(x), queries = layout.length_of(x), keys = layout.length_of(source);
  const at::ScalarType dtype = internals::autocast_dtype(x);

  OptionalTensor mask, padding;
  if (const OptionalTensor& given = attention.mask) {
    const bool is_shared = given->dim() == 2;
    const c10::SymInt shape[] = {batch * attention.heads, queries, keys};
    check_mask(layer.name, "attn_mask", *given, c10::SymIntArrayRef(shape).slice(is_shared ? 1 : 0), x);
    mask = as_ours(is_shared ? *given : given->unflatten_symint(0, {batch, attention.heads}), dtype);
  }
  if (const OptionalTensor& given = attention.padding) {
    const at::Tensor rows = given->dim() == 1 ? given->unsqueeze(0) : *given;
    check_mask(layer.name, "key_padding_mask", rows, {batch, keys}, x);
    padding = as_ours(rows.view_symint({batch, 1, 1, keys}), dtype);
  }
  if (!mask || !padding) return {mask ? mask : padding, {}, false};
  if (mask->scalar_type() == padding->scalar_type()) {
    return {mask->is_floating_point() ? mask->add(*padding) : mask->logical_and(*padding), {}, false};
  }
  const auto& [added, visible] = mask->is_floating_point() ? std::tie(*mask, *padding) : std::tie(*padding, *mask);
  return {added, visible, false};
}

}  // namespace leanops::ops::transformer_layer
