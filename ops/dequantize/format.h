#pragma once

// QLoRA's 4-bit weights (Dettmers et al., 2023), as bitsandbytes stores them.

#include <cstdint>

#include "ops/math/inline.h"

namespace leanops::math {

constexpr int kFourBitLevels = 16, kScaleLevels = 256, kBlocksInAGroup = 256;

/// An element is one of 16 levels, times its block's scale. With *double quantisation* a scale is in turn one of 256
/// levels, times the scale of its group of blocks, plus an offset.
struct FourBitWeights {
  const uint8_t* packed;  // two elements a byte, the first in the high half
  const float* levels;
  const void* scales;         // floats, or with `scale_levels` bytes
  const float* scale_levels;  // null without double quantisation
  const float *group_scales, *scale_offset;
  int64_t count;
  int block_bits;  // A block has 2^block_bits elements.

  LEANOPS_INLINE float scale_at(int64_t element) const {
    const int64_t block = element >> block_bits;
    if (scale_levels == nullptr) return static_cast<const float*>(scales)[block];
    const float level = scale_levels[static_cast<const uint8_t*>(scales)[block]];
    return level * group_scales[block / kBlocksInAGroup] + *scale_offset;
  }
};

}  // namespace leanops::math
