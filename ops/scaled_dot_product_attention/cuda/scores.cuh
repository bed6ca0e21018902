#pragma once

// From q k^T to weights: the scale and the bias.

#include "ops/cuda/access.cuh"
#include "ops/scaled_dot_product_attention/cuda/block_mask.cuh"

namespace leanops::cuda::attention {

/// Calls `use(i, bias)` for each of the thread's elements, straight from device memory. It is 0 outside the head's
/// queries, and past its keys.
template <class T, Rows kRows, class Use>
LEANOPS_INLINE void read_bias(const Problem& problem, const Head& head, Tile tile, const Use& use) {
  const Bias& bias = problem.bias;
  constexpr bool kByQuery = kRows == Rows::kQueries;
  const int row = (kByQuery ? tile.query : tile.key) * kTile + own_row(0);
  const int column = (kByQuery ? tile.key : tile.query) * kTile + lane() % 4 * 2;
  const int rows_left = (kByQuery ? head.queries.end : head.keys.end) - row;
  const int columns_left = (kByQuery ? head.keys.end : head.queries.end) - column;
  const int64_t down = kByQuery ? bias.strides.row : bias.strides.column,
                across = kByQuery ? bias.strides.column : bias.strides.row;
  const auto read_as = [&](const auto* elements) {
    elements += head.offset(bias.strides) + row * down + column * across;
#pragma unroll
    for (int i = 0; i < kAccumulatorSize; ++i) {
      const bool is_inside = 8 * half_of(i) < rows_left && column_of(i) < columns_left &&
                             !head.queries.starts_after(kByQuery ? row + 8 * half_of(i) : column + column_of(i));
      use(i, is_inside ? static_cast<float>(elements[8 * half_of(i) * down + column_of(i) * across]) : 0.0F);
    }
  };
  bias.dtype == DType::kFloat32 ? read_as(static_cast<const float*>(bias.data))
                                : read_as(static_cast<const T*>(bias.data));
}

template <class T>
LEANOPS_INLINE void round_biased(Accumulator& scores, const Problem& problem) {
  if (!problem.bias.rounds_sum) return;
#pragma unroll
  for (int i = 0; i < kAccumulatorSize; i += 2) {
    const uint32_t pair = rounded_pair<T>(scores[i], scores[i + 1]);
    scores[i] = half_of_pair<T>(pair, 0);
    scores[i + 1] = half_of_pair<T>(pair, 1);
  }
}

/// With no bias, no finite fill and a positive scale, a score is the bare q k^T, and the scale joins the exponent's
/// factor.
template <class T, bool kBiased>
struct Scoring {
  /// A weight is 2 to the power of this times its score, but for its row's sum.
  static LEANOPS_INLINE float factor(const Problem& problem) {
    return static_cast<float>(math::kLog2E) * (kBiased ? 1 : problem.scale);
  }

  /// Subtracting first keeps the largest weight exact, and a bias near float32's lowest from overflowing.
  static LEANOPS_INLINE float weight(float score, float shift, float factor, float correction = 0) {
    return power_of_two(kBiased ? fmaf(score - shift, factor, correction) : (score - shift) * factor);
  }

  /// The group starts loading a tile of the bias into this panel, if it goes through shared memory.
  static LEANOPS_INLINE void start_bias(uint32_t panel, const Problem& problem, const Head& head, Tile tile) {
    if (!kBiased || !problem.bias.is_staged) return;
    TileSource<1, kGroupThreads, false>({problem.bias, head, head.queries.unshifted(), head.keys.end}, tile.key * kTile)
        .start(panel, tile.query * kTile);
  }

  /// Converts q k^T to scores.
  template <Rows kRows>
  static LEANOPS_INLINE void add_bias(Accumulator& scores, uint32_t panel, const Problem& problem, const Head& head,
                                      Tile tile) {
    if (!kBiased) return;
    const auto add = [&](int i, float bias) { scores[i] = fmaf(scores[i], problem.scale, bias); };
    if (problem.bias.is_staged) {
#pragma unroll
      for (int part = 0; part < kAccumulatorSize / 8; ++part) {
        uint32_t pairs[4];
        if (kRows == Rows::kQueries) {
          load_matrices<true, false>(pairs, panel, warp() * kWarpRows, 2 * part);
        } else {
          load_matrices<false, true>(pairs, panel, 16 * part, 2 * warp());
        }
#pragma unroll
        for (int j = 0; j < 8; ++j) add(8 * part + j, half_of_pair<T>(pairs[j / 2], j % 2));
      }
    } else if (problem.bias.data) {
      read_bias<T, kRows>(problem, head, tile, add);
    } else {
#pragma unroll
      for (int i = 0; i < kAccumulatorSize; ++i) add(i, 0);
    }
    round_biased<T>(scores, problem);
  }
};

/// The gradient of a score, but for dropout's scale. `kept` is the weight or 0, and `grad` is that of `kept`.
LEANOPS_INLINE float score_gradient(float weight, float kept, float grad, float mean) {
  return fmaf(kept, grad, -weight * mean);
}

}  // namespace leanops::cuda::attention
