#pragma once

// Reductions take two launches and no atomics: blocks write partial sums, and a small kernel adds them in a fixed
// order.

#include <algorithm>

#include "ops/cuda/launch.h"

namespace leanops::cuda {

/// Laid out as [count][outputs][channels][step], in the compute type. Output o gets the sums over count and step.
struct PartialSums {
  const void* data;
  int64_t count, channels, step;
  int outputs;
  Buffer sums[3];
};

/// Lets the finishing kernel start up, and wait there for this one's results.
LEANOPS_INLINE void release_finish() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

/// How many blocks share each of `columns` columns of blocks, so that a multiprocessor gets `each` in all.
inline int blocks_down(int each, int64_t columns, int64_t most, const Launch& launch) {
  return static_cast<int>(std::clamp<int64_t>(launch.device.multiProcessorCount * each / columns, 1, most));
}

void launch_finish(const PartialSums& partial, const Launch& launch);

}  // namespace leanops::cuda
