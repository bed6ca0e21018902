#pragma once

#include "ops/cuda/launch.h"

namespace leanops::cuda {

/// Writes one mask of `numel` elements for each of the `keys` stored keys.
void launch_dropout_mask(bool* kept, int64_t keys, int64_t numel, const MaskArgs& mask, cudaStream_t stream);

}  // namespace leanops::cuda
