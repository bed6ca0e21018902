#pragma once

// The mask rule of docs/mask.md. It is a stored format: no change here may alter a bit of any mask.

#include <cstdint>

#include "ops/math/philox.h"

namespace leanops::math {

/// One Philox block holds the high halves of this many elements' draws.
constexpr int kBlockElements = 8;

struct MaskRule {
  Key key;
  uint64_t threshold;  // up to 2^32, which drops everything
};

inline uint64_t threshold_of(double p) {
  return static_cast<uint64_t>(p * 0x1p32 + 0.5);  // NOLINT(bugprone-incorrect-roundings): this is the format
}

inline double scale_of(double p) {
  return p == 1 ? 0 : 1 / (1 - p);
}

LEANOPS_INLINE uint32_t lane_of(const Block<uint32_t>& block, int lane) {
  return (block.words[lane / 2] >> (16 * (lane % 2))) & 0xFFFFU;
}

/// The 32-bit draws of the eight elements of one block.
class Draws {
 public:
  LEANOPS_INLINE Draws(Key key, uint64_t number) : high_(philox(key, number)), low_(philox(key, number | 1ULL << 63)) {}

  LEANOPS_INLINE uint32_t operator[](int lane) const { return lane_of(high_, lane) << 16 | lane_of(low_, lane); }

 private:
  Block<uint32_t> high_, low_;
};

/// Bit j is set if element 8 * number + j is kept.
LEANOPS_INLINE uint32_t exact_keep_bits(const MaskRule& rule, uint64_t number) {
  const Draws draws(rule.key, number);
  uint32_t bits = 0;
  for (int lane = 0; lane < kBlockElements; ++lane)
    bits |= static_cast<uint32_t>(draws[lane] >= rule.threshold) << lane;
  return bits;
}

/// A high half above this is kept and one below it dropped, so only a tie needs `exact_keep_bits` and a second block.
LEANOPS_INLINE uint32_t tie_of(const MaskRule& rule) {
  return rule.threshold >> 32 ? 0xFFFFU : static_cast<uint32_t>(rule.threshold >> 16);
}

}  // namespace leanops::math
