#include <ATen/ops/mul.h>

#include <cmath>

#include "ops/common/private_op.h"
#include "ops/linear_cross_entropy/args.h"

namespace leanops::ops::linear_cross_entropy {

void rescale_on_cpu(const at::Tensor& gradient, const at::Tensor& upstream, at::Tensor& out) {
  if (out.scalar_type() == upstream.scalar_type() && std::isfinite(upstream.item<double>())) {
    at::mul_out(out, gradient, upstream);
    return;
  }
  // torch's 16-bit product may round the factor first. A piece's float32 copies stay in the cache.
  constexpr int64_t kPiece = int64_t{1} << 17;
  const at::Tensor from = gradient.reshape(-1), to = out.view(-1);
  for (int64_t first = 0; first < to.numel(); first += kPiece) {
    const at::Tensor piece = rescaled(from.slice(0, first, first + kPiece), upstream, out.scalar_type());
    to.slice(0, first, first + kPiece).copy_(piece);
  }
}

TORCH_LIBRARY_IMPL(leanops, CPU, library) {
  register_at<Args, loss_in_slices>(library);
  register_at<GradientArgs, gradients_in_slices>(library);
}

}  // namespace leanops::ops::linear_cross_entropy
