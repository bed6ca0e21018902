#pragma once

#include "ops/cuda/launch.h"
#include "ops/math/activation.h"

namespace leanops::cuda {

struct GatedArgs {
  Buffer first, second;  // the result, or the gradients of gate and up, of which one may be missing
  int64_t numel;
  int64_t half_width;      // of a row, if those two are the halves of one tensor's rows; 0 if they are dense
  Operand grad, gate, up;  // there is no `grad` going forward
  math::Activation activation;
  bool drops;
  MaskArgs mask;
};

void launch_gated(const GatedArgs& args, const Launch& launch);

}  // namespace leanops::cuda
