#pragma once

// An adapter's passes over its *wide* matrices: x, the result and their gradients. The *thin* ones, low and its
// gradient, have a column for each rank. All are dense, 16-bit and aligned, and wide rows are whole vectors.

#include "ops/cuda/launch.h"

namespace leanops::cuda::lora {

constexpr int kRankTile = 16, kMostRank = 64, kMostWidth = 1 << 29;

struct Sizes {
  int64_t rows;
  int in, out, rank;
  DType dtype;

  /// Returns the rank of the thin matrices, and of the rounded adapters, which zeros fill up.
  int padded_rank() const { return rank <= kRankTile ? kRankTile : rank <= kMostRank / 2 ? kMostRank / 2 : kMostRank; }
};

/// down, up's transpose, or the gradient of either: [rank, width], in any dtype.
struct Adapter {
  Buffer buffer;
  int64_t rank_stride, column_stride;
};

/// low = dropout(x) down^T, and y = addend + scale low up^T.
struct Forward {
  Sizes sizes;
  Adapter down, up;
  const void *x, *addend;  // the addend may be null
  int64_t addend_pitch;    // 0 for a bias
  void* adapters;          // gets down and up's transpose, rounded, side by side: [padded rank, in + out]
  void *low, *y;           // y is null if only backward's needs are wanted
  float scale;
  bool drops;
  MaskArgs mask;
};

/// A gradient that is not wanted is null. So may x be without down's, and low without up's.
struct Backward {
  Sizes sizes;
  const void *grad, *x, *low, *adapters;
  void* grad_x;  // gets the adapter's share alone
  Adapter grad_down, grad_up;
  float scale;
  bool drops;
  MaskArgs mask;
};

/// Adapters that share their launches. They have the same rows, `in`, padded rank and dtype.
template <class Each>
struct Together {
  static constexpr int kMost = 3;  // query, key and value

  Each each[kMost];
  int count;
};

/// Whether this GPU, and the code that was built for it, have the tensor cores that the kernels need.
bool has_kernels(const Launch& launch);

void launch_forward(const Together<Forward>& all, const Launch& launch);
void launch_backward(const Together<Backward>& all, const Launch& launch);

}  // namespace leanops::cuda::lora
