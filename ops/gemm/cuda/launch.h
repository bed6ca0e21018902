#pragma once

#include "ops/cuda/launch.h"

namespace leanops::cuda {

/// Writes `rows` dense rows of `columns`: those of `from` at the top left, and zeros elsewhere. No dtype is float64.
struct PaddedCopy {
  Buffer from, to;
  int64_t from_rows, from_columns, from_pitch;
  int64_t rows, columns;
};

constexpr int kCopiesInLaunch = 8;

/// Takes up to `kCopiesInLaunch` copies, none of them empty.
void launch_copies(const PaddedCopy* copies, int count, cudaStream_t stream);

}  // namespace leanops::cuda
