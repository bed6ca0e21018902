#pragma once

#include "ops/cuda/launch.h"

namespace leanops::cuda {

/// Multiplies each value that is not 0 by `factor`, one number of the compute type. `to` may be `from`.
void launch_rescale(const Buffer& from, const Buffer& to, int64_t count, const void* factor, const Launch& launch);

}  // namespace leanops::cuda
