#pragma once

// The known answers of docs/mask.md.

#include <cstdint>

namespace leanops::test {

struct KnownDraw {
  int64_t seed, offset, index;
  uint32_t draw;
};

constexpr KnownDraw kKnownDraws[] = {
    {0, 0, 0, 0xe8d5d022},
    {0, 0, 1, 0x6627ddb3},
    {0, 0, 7, 0x9b003e1c},
    {0, 0, 8, 0x15e19c55},
    {42, 7, 1000003, 0x8c3c4870},
    {42, 7, 4294967301, 0xd5f54178},
    {42, 7, 34359738377, 0x91c864e5},
    {-3, 2305843009213693957, 12, 0xb947ae3a},
};

struct KnownMask {
  int64_t seed, offset, size;
  double p;
  int64_t dropped, sum_of_dropped_indices;
};

constexpr KnownMask kKnownMasks[] = {
    {42, 7, 1000000, 0.1, 100279, 49996722631},
    {42, 7, 1000000, 0.5, 500255, 250217298140},
};

/// The largest p that keeps an element with this draw. It and the next one both tie on the draw's high half.
constexpr double last_p_to_keep(uint32_t draw) {
  return draw * 0x1p-32;
}

constexpr double first_p_to_drop(uint32_t draw) {
  return last_p_to_keep(draw) + 0x1p-32;
}

}  // namespace leanops::test
