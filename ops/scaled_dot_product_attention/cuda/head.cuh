#pragma once

// One head of one sequence: where it lies among the leading dimensions, and which queries and keys it has.

#include "ops/scaled_dot_product_attention/cuda/launch.h"

namespace leanops::cuda::attention {

LEANOPS_INLINE int tiles_in(int length) {
  return (length + kTile - 1) / kTile;
}

/// Locates one head among the leading dimensions.
struct HeadIndex {
  int at[kLeading];

  /// Locates a head from its row-major position among `sizes`.
  static LEANOPS_INLINE HeadIndex numbered(uint32_t number, const int (&sizes)[kLeading]) {
    const uint32_t batch = number / sizes[2], outer = batch / sizes[1];
    return {{static_cast<int>(outer), static_cast<int>(batch - outer * sizes[1]),
             static_cast<int>(number - batch * sizes[2])}};
  }

  LEANOPS_INLINE int64_t number(const int (&sizes)[kLeading]) const {
    return (at[0] * sizes[1] + at[1]) * sizes[2] + at[2];
  }

  LEANOPS_INLINE int64_t offset(const Strides& strides) const {
    return at[0] * strides.leading[0] + at[1] * strides.leading[1] + at[2] * strides.leading[2];
  }
};

/// The positions from `begin` to `end`. Each has the row that lies `shift` further on. An empty range is all zeros.
struct Range {
  int begin, end, shift;

  /// No position is negative. Unsigned, the comparison costs nothing where `begin` is known to be 0.
  LEANOPS_INLINE bool starts_after(uint32_t position) const { return position < static_cast<uint32_t>(begin); }
  LEANOPS_INLINE bool has(int position) const { return !starts_after(position) && position < end; }

  LEANOPS_INLINE int first_tile() const { return static_cast<uint32_t>(begin) / kTile; }
  LEANOPS_INLINE bool misses(int tile) const { return starts_after(tile * kTile + kTile - 1) || tile * kTile >= end; }
  LEANOPS_INLINE Range unshifted() const { return {begin, end, 0}; }
};

/// Reads the range of a packed sequence, and returns whether its offsets are good.
LEANOPS_INLINE bool read_range(Range& range, const Packing& packing, int sequence, int sequences, int padded_length) {
  const int first = packing.offsets[sequence], last = packing.offsets[sequence + 1];
  const int start = packing.starts ? packing.starts[sequence] : 0;
  const bool is_ordered = first >= 0 && first <= last && last <= packing.tokens;
  const bool leaves_no_row = (sequence > 0 || first == 0) && (sequence < sequences - 1 || last == packing.tokens);
  const bool is_good = is_ordered && leaves_no_row && start >= 0 && last - first <= padded_length - start;
  range = is_good && last > first ? Range{start, start + (last - first), first - start} : Range{};
  return is_good;
}

/// Tiles always count from position 0 of the padded batch, so masks need not know of packed sequences.
struct Head : HeadIndex {
  /// Where `is_packed` is a constant, a call that is not packed spends no register on the ranges.
  LEANOPS_INLINE Head(const Problem& problem, const HeadIndex& index, bool is_packed)
      : HeadIndex(index), queries{0, problem.queries, 0}, keys{0, problem.keys, 0}, is_packed(is_packed) {
    if (!is_packed) return;
    has_good_offsets = read_range(queries, problem.packed_queries, at[1], problem.leading[1], problem.queries) &
                       read_range(keys, problem.packed_keys, at[1], problem.leading[1], problem.keys);
    if (!has_good_offsets) queries = keys = {};
  }

  /// Another head of the same sequence.
  LEANOPS_INLINE Head with_head(int head) const {
    Head other = *this;
    other.at[2] = head;
    return other;
  }

  /// The place of a query among those of all heads.
  LEANOPS_INLINE int64_t query_number(const Problem& problem, int query) const {
    if (!is_packed) return number(problem.leading) * problem.queries + query;
    return int64_t{at[2]} * problem.packed_queries.tokens + (query + queries.shift);
  }

  /// The place of a tile of queries among the problem's `query_tiles`.
  LEANOPS_INLINE int64_t query_tile_number(const Problem& problem, int tile) const {
    if (!is_packed) return number(problem.leading) * tiles_in(problem.queries) + tile;
    return at[2] * packed_tiles(problem.packed_queries.tokens, problem.leading[1]) +
           packed_tiles(queries.begin + queries.shift, at[1]) + (tile - queries.first_tile());
  }

  Range queries, keys;
  bool is_packed;
  bool has_good_offsets = true;  // If not, it has no queries or keys.
};

}  // namespace leanops::cuda::attention
