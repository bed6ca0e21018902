#pragma once

// Attention on tensor cores, after Dao, "FlashAttention-2" (2023). The weights are cut into tiles of 64 x 64, and a
// *group* of four warps takes one row or column of tiles. Backward has a kernel for each gradient that it must sum in
// another direction, so nothing is added by atomics.

#include "ops/cuda/launch.h"

namespace leanops::cuda::attention {

constexpr int kTile = 64;
constexpr int kWidest = 2 * kTile;

/// The dimensions before the last two: two of the batch, then the heads.
constexpr int kLeading = 3;

/// In elements, and 0 along a dimension that broadcasts.
struct Strides {
  int64_t leading[kLeading], row, column;
};

/// Rows are whole, aligned vectors, under 2^31 elements apart, except in a mask.
struct Matrices {
  void* data;
  Strides strides;
};

enum class TileState : uint8_t { kHidden, kPartial, kFull };

/// A tile of a bool mask. Bit j of `by_query[i]`, and bit i of `by_key[j]`, say whether query i sees key j.
struct TileBits {
  uint64_t by_query[kTile], by_key[kTile];
};

/// A bit-packed bool mask, with the state of each tile. Its strides count tiles. Without `tile_states` every key is
/// seen.
struct BlockMask {
  TileState* tile_states;
  TileBits* bits;
  Strides strides;
  bool fills;  // a hidden key's score is `fill`, and not -inf, so no tile is skipped
  float fill;
};

/// The bool mask, from which each pass makes its block mask. The sizes are its own.
struct BoolMask {
  Matrices matrices;
  int leading[kLeading], rows, columns;
};

/// An additive mask, if it has data.
struct Bias : Matrices {
  DType dtype;
  bool is_staged;   // it is laid out as the operands are, and goes through shared memory as they do
  bool rounds_sum;  // to the operands' dtype
};

/// A tile's dropout mask, bit-packed. Word i is for query i and the first 32 keys, and word 64 + i for the rest. Bit j
/// of its low half says whether key 2j of those is kept, and of its high half, key 2j + 1: a Philox block holds its
/// draws in such pairs, as an MMA's fragments do weights.
struct alignas(16) DropoutBits {
  uint32_t words[2 * kTile];
};

struct Dropout : KeyArgs {
  DropoutBits* stored;  // [Problem::query_tiles][tiles of keys]; if null, each kernel makes its own
  bool drops;
  bool is_skewed;  // rows may start inside a Philox block
  Strides index;
  int64_t first_index;
  float scale, inverse_scale;
};

/// The queries or keys of packed sequences, if it has offsets. The sequences run along the second leading dimension.
struct Packing {
  const int32_t *offsets, *starts;
  int tokens;  // the operand's rows, packed or not
};

/// The most tiles that so many sequences, with so many tokens in all, can meet.
constexpr int64_t packed_tiles(uint32_t tokens, int64_t sequences) {
  return tokens / kTile + 2 * sequences;
}

/// Query i sees the keys from i - left to i + right.
struct SlidingWindow {
  int left, right;
};

/// A side of a window that hides nothing, since no call has more queries or keys.
constexpr int kLongest = 1 << 30;

struct Problem {
  DType dtype;
  int leading[kLeading];
  int queries, keys;  // padded
  int width, value_width;
  int heads_per_key;
  bool is_causal;
  float scale;
  float blind_output;  // of a query that sees no key
  Matrices query, key, value, output;
  /// For each query, the logarithm of the sum of the exponentials of its scores, in the units of `Scoring`. It is +inf
  /// for one that sees no key.
  float* logsumexp;
  Bias bias;
  BlockMask block_mask;
  Dropout dropout;
  Packing packed_queries, packed_keys;
  SlidingWindow window;  // The block mask has it too. This only spares a look at tiles that are far away.

  constexpr bool is_packed() const { return packed_queries.offsets != nullptr; }
  int64_t query_tiles() const {
    return is_packed() ? leading[2] * packed_tiles(packed_queries.tokens, leading[1])
                       : heads() * divide_up(queries, kTile);
  }
  int64_t heads() const { return int64_t{leading[0]} * leading[1] * leading[2]; }
};

/// What the kernel for query's gradient leaves for the other two, for a tile of queries.
struct QueryTerms {
  float logsumexp[kTile];
  float mean[kTile];        // of the gradient of the weights, under those weights, without dropout's scale
  float correction[kTile];  // to the exponent, for what the logsumexp lost beside a huge bias
};

struct BackwardProblem : Problem {
  Matrices grad, grad_query, grad_key, grad_value;  // a gradient without data is not wanted
  QueryTerms* terms;                                // [query_tiles]
};

/// The gradient of the bias, as `parts` contiguous sums of shape [leading..., rows, columns]. A bias with one row or
/// column gets a tile's worth, which are still to be added up.
struct BiasSums {
  Buffer buffer;
  int parts, leading[kLeading], rows, columns;
  bool sums_rows, sums_columns;
};

/// Whether the kernels were built for the current device. It must be Ampere or later.
bool kernels_are_built();

/// Asserts that the offsets are good. Every kernel is safe without this, but forward then stops with no message.
void launch_check_offsets(const Problem& problem, const Launch& launch);

/// Fills the problem's block mask, but for tiles that no sequence meets.
void launch_make_block_mask(const Problem& problem, const BoolMask& mask, const Launch& launch);

/// Fills the problem's block mask from its window: one tile for each diagonal of tiles.
void launch_make_window_mask(const Problem& problem, const Launch& launch);

/// Fills `dropout.stored`, but for hidden tiles.
void launch_make_dropout_bits(const Problem& problem, const Launch& launch);

void launch_forward(const Problem& problem, const Launch& launch);

/// Always comes first, since it also writes the terms.
void launch_grad_query(const BackwardProblem& problem, const Launch& launch);
void launch_grad_keys(const BackwardProblem& problem, const Launch& launch);
void launch_grad_bias(const BackwardProblem& problem, const BiasSums& sums, const Launch& launch);

}  // namespace leanops::cuda::attention
