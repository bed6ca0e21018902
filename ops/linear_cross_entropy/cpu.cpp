#include <cmath>

#include "ops/common/private_op.h"
#include "ops/linear_cross_entropy/args.h"

namespace leanops::ops::linear_cross_entropy {

void rescale_on_cpu(const at::Tensor& gradient, const at::Tensor& upstream, at::Tensor& out) {
  const auto factor = upstream.item<double>();
  std::isfinite(factor) ? out.copy_(gradient).mul_(factor) : out.copy_(rescaled(gradient, upstream));
}

TORCH_LIBRARY_IMPL(leanops, CPU, library) {
  register_at<Args, loss_in_slices>(library);
  register_at<GradientArgs, gradients_in_slices>(library);
}

}  // namespace leanops::ops::linear_cross_entropy
