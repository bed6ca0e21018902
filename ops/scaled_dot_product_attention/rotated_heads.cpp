#include "ops/scaled_dot_product_attention/rotated_heads.h"

#include <ATen/ops/cat.h>

#include "ops/common/private_op.h"

namespace leanops::ops::attention {
namespace {

constexpr int64_t kBatchedRank = 3;

void fill_in_zeros(std::vector<at::Tensor>& grads, const HeadLayout& layout) {
  const at::Tensor given = *std::find_if(grads.begin(), grads.end(), [](const auto& grad) { return grad.defined(); });
  for (size_t part = 0; part < grads.size(); ++part) {
    if (grads[part].defined()) continue;
    at::SymDimVector size(given.sym_sizes());
    size[1] = part == 0 ? layout.heads : layout.key_heads;
    grads[part] = given.new_zeros_symint(size);
  }
}

at::Tensor empty_rows(const at::Tensor& query, const HeadLayout& layout) {
  const int64_t batch = query.size(0), length = query.size(2), width = layout.heads_in(kParts) * query.size(3);
  return at::empty({layout.batch_first ? batch : length, layout.batch_first ? length : batch, width}, query.options());
}

/// A rotation of no channels, which moves strided heads at twice the speed of `copy_`.
void copy_heads(const at::Tensor& from, const at::Tensor& to) {
  const at::Tensor no_angles = from.as_strided({from.size(2), 0}, {0, 1}), no_heads = to.slice(1, 0, 0);
  rotary::run_into({from, no_heads, no_angles, no_angles, /*interleaved=*/false, /*transposed=*/false}, {to, no_heads});
}

}  // namespace

Heads RotatedHeadsArgs::definition() const {
  std::vector<at::Tensor> parts = layout.split(packed, kParts);
  if (rotation.cos) {
    const rotary::NormedArgs rope{rotation.of(parts[0], parts[1]), rotation.norms};
    std::tie(parts[0], parts[1]) = rotation.has_norms() ? rope.definition() : call<rotary::Args>(rope);
  }
  return {parts[0], parts[1], parts[2]};
}

Heads RotatedHeadsArgs::run() const {
  if (rotation.cos && !rotation.has_norms() && !in_place) return definition();
  std::vector<at::Tensor> parts = layout.split(packed, kParts);
  const rotary::NormedArgs rope{rotation.of(parts[0], parts[1]), rotation.norms};
  if (rotation.has_norms()) {
    rope.check();
    std::tie(parts[0], parts[1]) = rope.run();
  } else if (rotation.cos) {
    rotary::run_into(rope, {parts[0], parts[1]});
  }
  return {parts[0], parts[1], parts[2]};
}

std::vector<at::Tensor> RotatedHeadsArgs::gradients(std::vector<at::Tensor> grads, GradDtype query_weight_dtype,
                                                    GradDtype key_weight_dtype) const {
  fill_in_zeros(grads, layout);
  const bool by_kernels = rotation.cos && !c10::GradMode::is_enabled() && rotation.is_fixed() &&
                          std::all_of(grads.begin(), grads.end(), is_kernel_readable);
  const at::Tensor rows = by_kernels ? empty_rows(grads[0], layout) : at::Tensor();
  const std::vector<at::Tensor> targets = by_kernels ? layout.split(rows, kParts) : std::vector<at::Tensor>(kParts);
  rotary::NormedResults back;
  if (rotation.has_norms()) {
    const std::vector<at::Tensor> parts = layout.split(packed, kParts);
    const rotary::NormedArgs forward{rotation.of(parts[0], parts[1]), rotation.norms};
    back = forward.gradients({grads[0], grads[1]}, query_weight_dtype, key_weight_dtype, {targets[0], targets[1]});
  } else if (!rotation.cos) {
    back = {grads[0], grads[1], {}, {}};
  } else if (by_kernels) {
    rotary::run_into(rotation.of(grads[0], grads[1], /*transposed=*/true), {targets[0], targets[1]});
    back = {targets[0], targets[1], {}, {}};
  } else {
    std::tie(back.query, back.key) = call(rotation.of(grads[0], grads[1], /*transposed=*/true));
  }
  if (by_kernels && back.query.is_same(targets[0])) {
    copy_heads(grads[2], targets[2]);
    return {rows, back.query_weight, back.key_weight};
  }
  const internals::WithoutAutocast guard;
  const auto joined = [&](const at::Tensor& heads) { return layout.joined(heads, kBatchedRank); };
  return {at::cat({joined(back.query), joined(back.key), joined(grads[2])}, -1), back.query_weight, back.key_weight};
}

}  // namespace leanops::ops::attention
