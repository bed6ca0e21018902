#pragma once

// The mask of a vector, as eight bits: bit j is set if element j is kept.

#include "ops/cuda/walk.cuh"

namespace leanops::cuda {

/// Read afresh at each use: from a key that it may hold, the compiler keeps twenty round keys in registers.
LEANOPS_INLINE math::Key key_of(const KeyArgs& mask, int64_t which = 0) {
  math::Key key = mask.rule.key;
  if (mask.stored_key) {
    asm volatile("ld.global.u64 %0, [%2]; ld.global.u64 %1, [%2+8];"
                 : "=&l"(key.seed), "=l"(key.offset)
                 : "l"(mask.stored_key + which));
  }
  return key;
}

/// The mask index of a flat position, which may lie past the tensor's end.
LEANOPS_INLINE Place locate_index(const MaskArgs& mask, int64_t flat) {
  return locate(mask.walk, flat, [&](auto row) {
    if (!mask.rows) return row;
    uint32_t padded;
    asm volatile("ld.global.u32 %0, [%1];"
                 : "=r"(padded)
                 : "l"(mask.rows + min(row, static_cast<decltype(row)>(mask.last_row))));
    return static_cast<decltype(row)>(padded);
  });
}

/// Decides by the high halves of the draws, two 16-bit lanes an instruction, and notes whether any was a tie.
class Verdicts {
 public:
  LEANOPS_INLINE uint32_t bits(const MaskArgs& mask, math::Key key, uint64_t number) {
    const math::Block<uint32_t> block = math::philox(key, number);
    uint32_t above = 0;  // the even elements in the low half, and the odd ones in the high half
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      nearest_ = __viaddmin_u16x2(block.words[w], mask.minus_ties, nearest_);
      above += __viaddmin_u16x2(__vmaxu2(block.words[w], mask.ties), mask.minus_ties, kBothHalves) << 2 * w;
    }
    return (above | above >> 15) & 0xFF;
  }

  LEANOPS_INLINE bool tied() const { return ((nearest_ - kBothHalves) & ~nearest_ & kBothHalves << 15) != 0; }

 private:
  uint32_t nearest_ = ~0U;  // a half is zero once one of its lanes has tied
};

LEANOPS_INLINE uint32_t block_bits(const MaskArgs& mask, uint64_t number, int64_t which = 0) {
  Verdicts verdicts;
  const uint32_t bits = verdicts.bits(mask, key_of(mask, which), number);
  return verdicts.tied() ? math::exact_keep_bits({key_of(mask, which), mask.rule.threshold}, number) : bits;
}

/// Returns the dropout bits of eight consecutive mask indices, given the bits of the block that holds the first and of
/// the next.
LEANOPS_INLINE uint32_t run_across(uint32_t first, uint32_t next, uint64_t index) {
  return (first | next << kVecSize) >> index % kVecSize & 0xFF;
}

/// Gathers the dropout bits of any eight flat positions, a run at a time. The bits above them are arbitrary.
LEANOPS_INLINE uint32_t gather_bits(const MaskArgs& mask, int64_t flat, int64_t which = 0) {
  const int64_t stride = mask.walk.axes[0].stride;
  uint32_t bits = 0;
  int done = 0;
#pragma unroll 1
  do {
    const Place place = locate_index(mask, flat + done);
    const uint32_t block = block_bits(mask, static_cast<uint64_t>(place.offset) / kVecSize, which);
    const int lane = place.offset & (kVecSize - 1);
    const int length = stride == 0 ? place.run : stride == 1 ? min(place.run, kVecSize - lane) : 1;
    const uint32_t piece = stride == 0 ? 0U - (block >> lane & 1) : block >> lane;
    bits |= (piece & ((1U << length) - 1)) << done;
    done += length;
  } while (done < kVecSize);
  return bits;
}

/// The mask of up to four vectors, `stride` flat positions apart. Making them together shares the round keys and the
/// branches, and is best done while their loads are on the way.
template <int kVecs>
class BatchMask {
 public:
  LEANOPS_INLINE BatchMask(const MaskArgs& mask, bool drops, int64_t start, int64_t stride) {
    if (!drops || try_runs(mask, start, stride)) return;
#pragma unroll 1
    for (int k = kVecs - 1; k >= 0; --k) bits_ = bits_ << 8 | (gather_bits(mask, start + k * stride) & 0xFF);
  }

  LEANOPS_INLINE uint32_t operator[](int k) const { return bits_ >> 8 * k; }

 private:
  /// Fails on a tie, or unless each vector has consecutive indices.
  LEANOPS_INLINE bool try_runs(const MaskArgs& mask, int64_t start, int64_t stride) {
    uint64_t index[kVecs];
    if (mask.walk.kind == WalkKind::kDense) {
#pragma unroll
      for (int k = 0; k < kVecs; ++k) index[k] = mask.walk.start + start + k * stride;
    } else {
      bool consecutive = mask.walk.axes[0].stride == 1;
#pragma unroll
      for (int k = 0; k < kVecs; ++k) {
        const Place place = locate_index(mask, start + k * stride);
        index[k] = place.offset;
        consecutive &= place.run == kVecSize;
      }
      if (!consecutive) return false;
    }

    Verdicts verdicts;
    uint32_t bits = 0, skew = 0;
    const math::Key key = key_of(mask);
#pragma unroll
    for (int k = 0; k < kVecs; ++k) {
      bits |= verdicts.bits(mask, key, index[k] / kVecSize) << 8 * k;
      skew |= index[k];
    }
    if (skew % kVecSize != 0) {
      const uint32_t first = bits;
      const math::Key again = key_of(mask);
      bits = 0;
#pragma unroll
      for (int k = 0; k < kVecs; ++k) {
        bits |= run_across(first >> 8 * k & 0xFF, verdicts.bits(mask, again, index[k] / kVecSize + 1), index[k])
                << 8 * k;
      }
    }
    bits_ = bits;
    return !verdicts.tied();
  }

  uint32_t bits_ = ~0U;
};

/// The mask's scale where kept and 0 where dropped.
template <class T>
LEANOPS_INLINE Vec<T> factors(const MaskArgs& mask, uint32_t bits) {
  const T scale = std::is_same_v<T, float> ? mask.float_scale : mask.scale;
  return Vec<T>::from([&](int j) { return bits >> j & 1 ? scale : T(0); });
}

}  // namespace leanops::cuda
