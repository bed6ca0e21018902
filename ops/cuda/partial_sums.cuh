#pragma once

// Reductions take two launches and no atomics: blocks write partial sums, and a small kernel adds them in a fixed
// order.

#include "ops/cuda/kernels.h"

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

void launch_finish(const PartialSums& partial, const Launch& launch);

}  // namespace leanops::cuda
