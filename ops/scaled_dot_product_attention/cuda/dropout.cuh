#pragma once

// A tile's dropout mask: how its bits are made, and how a thread finds its own among them.

#include "ops/cuda/mask.cuh"
#include "ops/scaled_dot_product_attention/cuda/block_mask.cuh"

namespace leanops::cuda::attention {

constexpr int kWordKeys = 32;

/// The elements of up to four consecutive blocks, in a word's order.
template <int kBlocks>
LEANOPS_INLINE uint32_t kept_in_blocks(const Dropout& dropout, uint64_t first) {
  // Clamped to the tie and its two neighbours, a high half becomes a two-bit code: dropped, tied or kept.
  const uint32_t tie = dropout.ties & 0xFFFFU;
  const uint32_t floors = max(tie, 1U) * kBothHalves - kBothHalves, ceilings = min(tie + 1, 0xFFFFU) * kBothHalves;
  constexpr uint32_t kLowBits = 0x55555555;
  const uint32_t origin = (kBothHalves - dropout.ties) * (kLowBits >> (32 - 4 * kBlocks));
  uint32_t codes[2] = {origin, origin};
  const math::Key key = key_of(dropout);
#pragma unroll
  for (int b = 0; b < kBlocks; ++b) {
    const math::Block<uint32_t> block = math::philox(key, first + b);
#pragma unroll
    for (int w = 0; w < 4; ++w)
      codes[w % 2] += __vminu2(__vmaxu2(block.words[w], floors), ceilings) << (4 * b + w / 2 * 2);
  }
  uint32_t word = (codes[0] >> 1 & kLowBits) | (codes[1] & ~kLowBits);
#pragma unroll 1
  for (uint32_t tied = (codes[0] | codes[1]) & kLowBits; tied != 0; tied &= tied - 1) {
    const int b = (__ffs(tied) - 1) % 16 / 4;
    const uint32_t bits = math::exact_keep_bits({key_of(dropout), dropout.rule.threshold}, first + b);
#pragma unroll
    for (int j = 0; j < kVecSize; ++j) word |= (bits >> j & 1) << (4 * b + j / 2 + j % 2 * 16);
  }
  return word;
}

constexpr int kWordBlocks = kWordKeys / kVecSize;

/// The word that starts `skew` elements into `word`, and ends in the block after that, `next`.
LEANOPS_INLINE uint32_t skewed_word(uint32_t word, uint32_t next, uint32_t skew) {
  const uint32_t even = __byte_perm(word, next, 0x5410), odd = __byte_perm(word, next, 0x7632);
  return __byte_perm((skew % 2 ? odd : even) >> skew / 2, (skew % 2 ? even : odd) >> (skew + 1) / 2, 0x5410);
}

/// The word whose first key has this mask index.
LEANOPS_INLINE uint32_t word_at(const Dropout& dropout, uint64_t index) {
  const uint32_t word = kept_in_blocks<kWordBlocks>(dropout, index / kVecSize);
  if (!dropout.is_skewed) return word;
  return skewed_word(word, kept_in_blocks<1>(dropout, index / kVecSize + kWordBlocks), index % kVecSize);
}

LEANOPS_INLINE int64_t index_at(const Dropout& dropout, const Head& head, int query, int key) {
  return dropout.first_index + head.offset(dropout.index) + query * dropout.index.row + key;
}

/// Returns the mask index of the first key of the word that this thread makes.
LEANOPS_INLINE int64_t own_index(const Dropout& dropout, const Head& head, Tile tile) {
  return index_at(dropout, head, tile.query * kTile + group_thread() % kTile,
                  tile.key * kTile + group_thread() / kTile * kWordKeys);
}

/// Brings a group the dropout bits of each tile in one row of them, or column. They are there after `finish_loads`.
template <Rows kRows>
class DropoutBitsSource {
 public:
  LEANOPS_INLINE DropoutBitsSource(const Problem& problem, const Head& head, int own) : problem_(problem) {
    const Tile first = tile_at<kRows>(own, 0);
    const int64_t tile = head.query_tile_number(problem, first.query) * tiles_in(problem.keys) + first.key;
    start_ =
        problem.dropout.stored ? tile * sizeof(DropoutBits) + lane() * 16 : own_index(problem.dropout, head, first);
  }

  LEANOPS_INLINE void start(DropoutBits& to, int position) const {
    const Dropout& dropout = problem_.dropout;
    if (dropout.stored) {
      const int tiles = kRows == Rows::kQueries ? position : position * tiles_in(problem_.keys);
      const char* from = reinterpret_cast<const char*>(dropout.stored + tiles) + start_;
      if (warp() == 0) start_copy(address_of(&to) + lane() * 16, from, 16);
    } else {
      const int64_t index = start_ + position * kTile * (kRows == Rows::kQueries ? 1 : dropout.index.row);
      to.words[group_thread()] = dropout.drops ? word_at(dropout, index) : ~0U;
    }
  }

 private:
  const Problem& problem_;
  int64_t start_;  // the thread's offset among the stored dropout bits, or else its mask index
};

/// Whether each of a thread's elements is kept.
template <Rows kRows>
class Kept;

template <>
class Kept<Rows::kQueries> {
 public:
  LEANOPS_INLINE explicit Kept(const DropoutBits& dropout_bits) {
#pragma unroll
    for (int w = 0; w < 4; ++w) words_[w] = dropout_bits.words[w % 2 * kTile + own_row(w / 2)] << (3 - lane() % 4);
  }

  LEANOPS_INLINE bool operator[](int i) const { return word_of(i) & 1U << (i / 4 % 4 * 4 + 3 + i % 2 * 16); }

  /// Returns all ones in each kept half of the pair that starts with element i. prmt can fill a byte with another's
  /// sign.
  LEANOPS_INLINE uint32_t pair_mask(int i) const {
    const int step = i / 4 % 4;
    uint32_t mask = word_of(i) << (step % 2 ? 0 : 4);
    asm("prmt.b32 %0, %0, 0, %1;" : "+r"(mask) : "r"(step < 2 ? 0xAA88 : 0xBB99));
    return mask;
  }

 private:
  LEANOPS_INLINE uint32_t word_of(int i) const { return words_[2 * half_of(i) + i / 16]; }

  uint32_t words_[4];
};

template <>
class Kept<Rows::kKeys> {
 public:
  LEANOPS_INLINE explicit Kept(const DropoutBits& dropout_bits) : bits_(dropout_bits) {}

  LEANOPS_INLINE bool operator[](int i) const {
    const int key = own_row(half_of(i)) % kWordKeys;
    const uint2 pair =
        reinterpret_cast<const uint2*>(bits_.words)[(warp() / 2 * kTile + column_of(i)) / 2 + lane() % 4];
    return (i % 2 ? pair.y : pair.x) & 1U << (key / 2 + key % 2 * 16);
  }

 private:
  const DropoutBits& bits_;
};

}  // namespace leanops::cuda::attention
