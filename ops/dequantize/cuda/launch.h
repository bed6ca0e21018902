#pragma once

#include "ops/cuda/launch.h"
#include "ops/dequantize/format.h"

namespace leanops::cuda {

struct DequantizeArgs {
  math::FourBitWeights weights;
  Buffer y;  // aligned to 16 bytes
};

void launch_dequantize(const DequantizeArgs& args, const Launch& launch);

}  // namespace leanops::cuda
