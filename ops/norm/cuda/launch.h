#pragma once

#include "ops/cuda/launch.h"

namespace leanops::cuda {

struct NormArgs {
  Buffer total, weight;
  void* rstd_mean;  // [rstd, mean][rows] in the compute type
  int64_t rows, width;
  bool centred, drops;
  bool is_lone;  // total is x as it stands: there is no bias, mask or residual, and no gradient of total's own
  MaskArgs mask;
  double addend;  // to the weight, which reads as zeros if it is missing
};

struct NormForwardArgs : NormArgs {
  Buffer x, bias, residual, norm_bias, normed, copy;
  double eps;
};

struct NormBackwardArgs : NormArgs {
  Buffer grad_normed, grad_copy, grad_total, grad_x, grad_residual;
  Buffer sums[3];  // the gradients of bias, norm_weight and norm_bias
};

void launch_norm(const NormForwardArgs& args, const Launch& launch);
void launch_norm_backward(const NormBackwardArgs& args, const Launch& launch);

}  // namespace leanops::cuda
