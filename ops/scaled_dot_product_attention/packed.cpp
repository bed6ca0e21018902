#include "ops/scaled_dot_product_attention/packed.h"

#include <ATen/ops/cat.h>

#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/common/torch_internals.h"
#include "ops/scaled_dot_product_attention/tiled.h"

namespace leanops::ops::attention {
namespace {

constexpr int64_t kParts = 3;

void take_parts(Operands& operands, const at::Tensor& packed, const HeadLayout& layout) {
  std::vector<at::Tensor> parts = layout.split(packed, kParts);
  operands.query = std::move(parts[0]);
  operands.key = std::move(parts[1]);
  operands.value = std::move(parts[2]);
}

void check_rows(const char* name, const at::Tensor& rows, int64_t heads, int64_t parts) {
  check_floating(kOp, name, rows);
  LEANOPS_CHECK_VALUE(heads > 0 && heads <= INT32_MAX, kOp, "heads must be between 1 and 2^31, but got ", heads);
  LEANOPS_CHECK_VALUE((rows.dim() == 2 || rows.dim() == 3) && rows.sym_size(-1) % (parts * heads) == 0, kOp, name,
                      " must have 2 or 3 dimensions, and ", parts * heads, " heads along the last, but got ",
                      rows.sym_sizes());
}

/// Where torch's function is the better choice, or may be, `answer` decides.
bool runs_as_one_node(const Request& request, const at::Tensor& packed, const HeadLayout& layout) {
  const OptionalTensor& attn_mask = request.operands.attn_mask;
  if (!is_direct(packed) || (attn_mask && !is_direct(*attn_mask))) return false;
  return packed.is_cpu() ? request.dropout_p > 0
                         : tiled_serves(packed.device(), packed.scalar_type(), packed.size(-1) / kParts / layout.heads);
}

}  // namespace

std::vector<at::Tensor> HeadLayout::split(const at::Tensor& rows, int64_t parts) const {
  const at::Tensor batched = rows.dim() == 2 ? rows.unsqueeze(batch_first ? 0 : 1) : rows;
  const int64_t all_heads = parts * heads;
  const at::Tensor all =
      batched.view_symint({batched.sym_size(0), batched.sym_size(1), all_heads, batched.sym_size(2) / all_heads})
          .permute({batch_first ? 0 : 1, 2, batch_first ? 1 : 0, 3});
  return parts == 1 ? std::vector{all} : all.split(heads, 1);
}

at::Tensor HeadLayout::joined(const at::Tensor& split, int64_t rank) const {
  const at::Tensor by_rows = split.permute({batch_first ? 0 : 2, batch_first ? 2 : 0, 1, 3});
  const c10::SymIntArrayRef size = by_rows.sym_sizes();
  const at::SymDimVector batched{size[0], size[1], size[2] * size[3]}, alone{split.sym_size(2), batched[2]};
  return by_rows.reshape_symint(rank == 2 ? alone : batched);
}

PackedArgs::Result PackedArgs::run() const {
  auto [output, statistics] = call(split);
  return {layout.joined(output, packed.dim()), std::move(statistics)};
}

void PackedBackwardArgs::check() const {
  check_rows("packed", packed, layout.heads, kParts);
  check_rows("the gradient", grad, layout.heads, 1);
  if (output) check_rows("output", *output, layout.heads, 1);
}

BackwardArgs PackedBackwardArgs::split_args() const {
  const at::ScalarType dtype = packed.scalar_type();
  BackwardArgs args{Args{{{}, {}, {}, attn_mask, padding}, mask, is_causal, scale},
                    layout.split(grad, 1)[0],
                    statistics,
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

at::Tensor answer(Request request, const at::Tensor& packed, const HeadLayout& layout) {
  check_rows("packed", packed, layout.heads, kParts);
  if (!runs_as_one_node(request, packed, layout)) {
    take_parts(request.operands, packed, layout);
    return layout.joined(answer(request), packed.dim());
  }
  {
    const internals::BelowAutograd guard;
    take_parts(request.operands, packed, layout);
  }
  const at::SymDimVector shape = checked_weights_shape(request.operands, /*enable_gqa=*/false);
  Mask mask = mask_for(kOp, packed, shape, request.dropout_p, /*training=*/true, request.dropout_key, request.generator,
                       request.window);
  return as_one_node(
      {packed, layout, {aligned(request.operands, shape), std::move(mask), request.is_causal, request.scale}});
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_private<PackedBackwardArgs>(library);
}

}  // namespace leanops::ops::attention
