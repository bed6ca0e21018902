#include "ops/scaled_dot_product_attention/packed.h"

#include <ATen/ops/cat.h>

#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/common/torch_internals.h"

namespace leanops::ops::attention {

void take_parts(Operands& operands, const at::Tensor& packed, const HeadLayout& layout) {
  std::vector<at::Tensor> parts = layout.split(packed, kParts);
  operands.query = std::move(parts[0]);
  operands.key = std::move(parts[1]);
  operands.value = std::move(parts[2]);
}

void check_rows(const char* name, const at::Tensor& rows, const HeadLayout& layout, int64_t parts) {
  check_floating(kOp, name, rows);
  LEANOPS_CHECK_VALUE(layout.heads > 0 && layout.heads <= INT32_MAX, kOp, "heads must be between 1 and 2^31, but got ",
                      layout.heads);
  LEANOPS_CHECK_VALUE(layout.key_heads > 0 && layout.heads % layout.key_heads == 0, kOp, "key_heads must divide ",
                      layout.heads, ", but got ", layout.key_heads);
  LEANOPS_CHECK_VALUE((rows.dim() == 2 || rows.dim() == 3) && rows.sym_size(-1) % layout.heads_in(parts) == 0, kOp,
                      name, " must have 2 or 3 dimensions, and ", layout.heads_in(parts),
                      " heads along the last, but got ", rows.sym_sizes());
}

std::vector<at::Tensor> HeadLayout::split(const at::Tensor& rows, int64_t parts) const {
  const at::Tensor batched = rows.dim() == 2 ? rows.unsqueeze(batch_first ? 0 : 1) : rows;
  const int64_t all_heads = heads_in(parts);
  const at::Tensor all =
      batched.view_symint({batched.sym_size(0), batched.sym_size(1), all_heads, batched.sym_size(2) / all_heads})
          .permute({batch_first ? 0 : 1, 2, batch_first ? 1 : 0, 3});
  if (parts == 1) return {all};
  const std::array counts{heads, key_heads, key_heads};
  return all.split_with_sizes(at::IntArrayRef(counts).slice(kParts - parts), 1);
}

at::Tensor HeadLayout::joined(const at::Tensor& split, int64_t rank) const {
  const at::Tensor by_rows = split.permute({batch_first ? 0 : 2, batch_first ? 2 : 0, 1, 3});
  const c10::SymIntArrayRef size = by_rows.sym_sizes();
  const at::SymDimVector batched{size[0], size[1], size[2] * size[3]}, alone{split.sym_size(2), batched[2]};
  return by_rows.reshape_symint(rank == 2 ? alone : batched);
}

bool Rotation::is_fixed() const {
  const auto fits = [](const OptionalTensor& each) {
    return !each || (is_kernel_readable(*each) && !each->requires_grad());
  };
  return fits(cos) && fits(sin);
}

// A selective checkpoint may keep the projection's output, and must meet the same calls in both of its passes.
bool may_rotate_in_place(const at::Tensor& packed) {
  return !internals::is_watched() && packed.is_contiguous() && is_kernel_readable(packed) && packed.storage().unique();
}

at::Tensor Rotation::applied(const at::Tensor& packed, const HeadLayout& layout, bool transposed, bool in_place) const {
  if (in_place) {
    const internals::BelowAutograd guard;
    const std::vector<at::Tensor> parts = layout.split(packed, kParts);
    rotary::run_into(of(parts[0], parts[1], transposed), {parts[0], parts[1]});
    return packed.alias();
  }
  const std::vector<at::Tensor> parts = layout.split(packed, kParts);
  const auto [query, key] = call(of(parts[0], parts[1], transposed));
  const internals::WithoutAutocast guard;
  const auto rows = [&](const at::Tensor& heads) { return layout.joined(heads, packed.dim()); };
  return at::cat({rows(query), rows(key), rows(parts[2])}, -1);
}

PackedArgs::Result PackedArgs::run() const {
  Args args = split;
  at::Tensor rotated;
  if (rotation.cos) {
    rotated = rotation.applied(packed, layout, /*transposed=*/false, in_place);
    if (!in_place) take_parts(args, rotated, layout);
  }
  auto [output, logsumexp] = call(args);
  return {layout.joined(output, packed.dim()), std::move(rotated), std::move(logsumexp)};
}

void PackedBackwardArgs::check() const {
  check_rows("packed", packed, layout, kParts);
  check_rows("the gradient", grad, layout, 1);
  if (output) check_rows("output", *output, layout, 1);
}

BackwardArgs PackedBackwardArgs::split_args() const {
  const at::ScalarType dtype = packed.scalar_type();
  BackwardArgs args{Args{{{}, {}, {}, attn_mask, padding, sequences}, mask, is_causal, scale, masking},
                    layout.split(grad, 1)[0],
                    logsumexp,
                    dtype,
                    dtype,
                    dtype,
                    mask_dtype,
                    {}};
  take_parts(args, packed, layout);
  if (output) args.output = layout.split(*output, 1)[0];
  args.check();
  return args;
}

PackedGradients PackedBackwardArgs::allocate() const {
  PackedGradients out{{}, split_args(), {}};
  out.packed = at::empty_symint(packed.sym_sizes(), packed.options());
  const std::vector<at::Tensor> parts = layout.split(out.packed, kParts);
  out.split = {parts[0], parts[1], parts[2], gradient_like(or_undefined(attn_mask), mask_dtype)};
  return out;
}

PackedBackwardArgs::Result PackedBackwardArgs::definition() const {
  const std::vector<at::Tensor> parts = split_args().definition();
  const at::Tensor rows = layout.joined(at::cat(at::TensorList(parts).slice(0, kParts), 1), packed.dim());
  return only_defined({rows.contiguous(), mask_dtype ? parts.back() : at::Tensor()});
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_private<PackedBackwardArgs>(library);
}

}  // namespace leanops::ops::attention
