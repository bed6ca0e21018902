#pragma once

#include "ops/cuda/launch.h"

namespace leanops::cuda {

/// Contiguous rows, which a table of `count` entries picks from or describes.
struct TableRows {
  const void* data;
  const int32_t* table;
  int64_t count, row_bytes;
};

/// Row i of `to` is row `table[i]` of the `available` ones, or zeros.
struct TakeRowsArgs {
  TableRows from;
  int64_t available;
  void* to;
};

void launch_take_rows(const TakeRowsArgs& args, const Launch& launch);

struct SkippedGradientArgs {
  TableRows grad;
  DType dtype;
  void* overflow;
};

/// In a row whose entry is negative, a finite number other than zero sets `is_bad`, and any other `overflow` to NaN.
void launch_check_skipped(const SkippedGradientArgs& args, int32_t* is_bad, const Launch& launch);

}  // namespace leanops::cuda
