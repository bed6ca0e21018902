#include "ops/packing/skipped_gradient.h"

#include "ops/common/devices.h"

namespace leanops::ops::packing {
namespace {

/// A first look, at the speed of memory. It ignores the sign of a zero.
template <class Bits>
bool are_all_zero(const at::Tensor& grad, const at::Tensor& packed_rows) {
  const int64_t width = grad.numel() / packed_rows.numel();
  const auto* rows = packed_rows.const_data_ptr<int32_t>();
  const auto* values = static_cast<const Bits*>(grad.const_data_ptr());
  Bits any = 0;
  for (int64_t row = 0; row < packed_rows.numel(); ++row, values += width) {
    if (rows[row] >= 0) continue;
    for (int64_t i = 0; i < width; ++i) any |= values[i];
  }
  return static_cast<Bits>(any << 1) == 0;
}

}  // namespace

void check_skipped_gradient(const at::Tensor& grad, const at::Tensor& packed_rows, const at::Tensor& packed_grad) {
  if (grad.numel() == 0 || packed_grad.numel() == 0) return;
  if constexpr (kWithCuda) {
    if (grad.is_cuda() && grad.is_floating_point() && grad.element_size() > 1)
      return check_on_cuda(grad, packed_rows, packed_grad);
  }
  if (grad.is_cpu() && grad.is_floating_point()) {
    if (grad.element_size() == 2 && are_all_zero<uint16_t>(grad, packed_rows)) return;
    if (grad.element_size() == 4 && are_all_zero<uint32_t>(grad, packed_rows)) return;
  }
  const at::Tensor skipped =
      grad.detach().view({packed_rows.numel(), -1}).masked_select(packed_rows.lt(0).view({-1, 1}));
  const at::Tensor is_finite = skipped.isfinite();
  if (skipped.ne(0).logical_and(is_finite).any().item<bool>()) refuse_skipped_gradient();
  if (!is_finite.all().item<bool>()) packed_grad.detach().view(-1)[0].fill_(NAN);
}

void refuse_skipped_gradient() {
  TORCH_CHECK(false,
              "leanops: skip_padding has skipped the padded positions, but a gradient has reached one, so this step's "
              "gradients are wrong. The loss probably reads padding: labels that are left on pads (set them to -100), "
              "pooling without the mask, or a softmax over every position. Mask those, or do without skip_padding.");
}

}  // namespace leanops::ops::packing
