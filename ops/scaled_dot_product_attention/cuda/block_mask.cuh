#pragma once

// Which keys a query sees, by the causal mask, the bool mask and the range of the keys.

#include "ops/scaled_dot_product_attention/cuda/tiles.cuh"

namespace leanops::cuda::attention {

constexpr float kHidden = -INFINITY;

/// What a tile's rows are in registers. Only the kernel for the gradients of key and value has them as keys.
enum class Rows : bool { kQueries, kKeys };

/// A tile of one head's weights, counted in tiles.
struct Tile {
  int query, key;
};

/// Locates a tile from the tile of its rows, and the position along the other dimension.
template <Rows kRows>
LEANOPS_INLINE Tile tile_at(int own, int position) {
  return kRows == Rows::kQueries ? Tile{own, position} : Tile{position, own};
}

LEANOPS_INLINE int64_t place_in(const BlockMask& block_mask, const Head& head, Tile tile) {
  return head.offset(block_mask.strides) + tile.query * block_mask.strides.row + tile.key * block_mask.strides.column;
}

/// Gives the state of each tile in one row or column of tiles. Rows outside their range are never stored, and
/// queries outside theirs have no gradient, so neither makes a tile partial.
template <Rows kRows>
class Line {
 public:
  LEANOPS_INLINE Line(const Problem& problem, const Head& head, int own)
      : block_mask_(problem.block_mask),
        tile_states_(block_mask_.tile_states + place_in(block_mask_, head, tile_at<kRows>(own, 0))),
        keys_(head.keys) {
    if (kRows == Rows::kQueries) {
      const int last = tiles_in(head.keys.end) - 1;
      const bool meets_diagonal = problem.is_causal && own <= last;
      cut_ = meets_diagonal ? own : last + (head.keys.end % kTile == 0);
      bound_ = head.queries.misses(own) ? -1 : meets_diagonal ? own : last;
    } else {
      cut_ = problem.is_causal ? own : -1;
      bound_ = head.keys.misses(own) ? INT_MAX : cut_;
    }
  }

  /// `position` must lie within the weights, and if it is a tile of queries, meet their range.
  LEANOPS_INLINE TileState operator[](int position) const {
    constexpr bool kByQuery = kRows == Rows::kQueries;
    if (kByQuery ? position > bound_ || keys_.starts_after(position * kTile + kTile - 1) : position < bound_)
      return TileState::kHidden;
    const bool is_cut = position == cut_ || (kByQuery && keys_.starts_after(position * kTile));
    const TileState uncut = is_cut ? TileState::kPartial : TileState::kFull;
    if (!block_mask_.tile_states) return uncut;
    const TileState masked =
        tile_states_[position * static_cast<int>(kByQuery ? block_mask_.strides.column : block_mask_.strides.row)];
    return masked == TileState::kFull ? uncut : masked;
  }

 private:
  const BlockMask& block_mask_;
  const TileState* tile_states_;
  Range keys_;
  int cut_;    // the tile that the diagonal or the end of the keys runs through
  int bound_;  // the last tile of keys that is not hidden, or the first of queries
};

/// A bit for each column that the bool mask shows to a row of the tile.
template <Rows kRows>
LEANOPS_INLINE uint64_t unmasked_in_row(const Problem& problem, const Head& head, Tile tile, int row) {
  if (!problem.block_mask.tile_states) return ~uint64_t{0};
  const TileBits& bits = problem.block_mask.bits[place_in(problem.block_mask, head, tile)];
  return kRows == Rows::kQueries ? bits.by_query[row] : bits.by_key[row];
}

/// Returns a bit for each column that the causal mask and the range of the keys show to a row of the tile.
template <Rows kRows>
LEANOPS_INLINE uint64_t in_bounds_in_row(const Problem& problem, const Head& head, Tile tile, int row) {
  constexpr uint64_t kAll = ~uint64_t{0};
  constexpr bool kByQuery = kRows == Rows::kQueries;
  uint64_t seen = kAll;
  if (problem.is_causal && tile.key == tile.query) seen = kByQuery ? kAll >> (kTile - 1 - row) : kAll << row;
  if (kByQuery && head.keys.starts_after(tile.key * kTile)) seen &= kAll << (head.keys.begin - tile.key * kTile);
  return kByQuery ? seen & kAll >> max((tile.key + 1) * kTile - head.keys.end, 0) : seen;
}

/// Calls `use(i, is_set)` for each of the thread's elements, with its bit of `bits_in_row(row)`.
template <class BitsInRow, class Use>
LEANOPS_INLINE void for_each_bit(const BitsInRow& bits_in_row, const Use& use) {
  const uint64_t bits[2] = {bits_in_row(own_row(0)) >> lane() % 4 * 2, bits_in_row(own_row(1)) >> lane() % 4 * 2};
#pragma unroll
  for (int i = 0; i < kAccumulatorSize; ++i) {
    const auto word = static_cast<uint32_t>(bits[half_of(i)] >> column_of(i) / 32 * 32);
    use(i, (word & 1U << column_of(i) % 32) != 0);
  }
}

/// Masks the scores of a partial tile. If `fills`, what the bool mask hides gets its finite score.
template <Rows kRows>
LEANOPS_INLINE void hide_unseen(Accumulator& scores, const Problem& problem, const Head& head, Tile tile, bool fills) {
  const auto unmasked = [&](int row) { return unmasked_in_row<kRows>(problem, head, tile, row); };
  if (fills)
    for_each_bit(unmasked, [&](int i, bool is_seen) { scores[i] = is_seen ? scores[i] : problem.block_mask.fill; });
  for_each_bit(
      [&](int row) {
        return (fills ? ~uint64_t{0} : unmasked(row)) & in_bounds_in_row<kRows>(problem, head, tile, row);
      },
      [&](int i, bool is_seen) { scores[i] = is_seen ? scores[i] : kHidden; });
}

}  // namespace leanops::cuda::attention
