#pragma once

// Philox4x32-10: Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (SC 2011).

#include <cstdint>

#include "ops/math/inline.h"

#ifdef __CUDACC__
#include <curand_philox4x32_x.h>
#endif

namespace leanops::math {

struct Key {
  uint64_t seed;
  uint64_t offset;
};

template <class Word>
struct Block {
  Word words[4];
};

LEANOPS_INLINE uint64_t multiply_low_halves(uint64_t a, uint32_t b) {
  return (a & 0xFFFFFFFFU) * b;
}

/// Computes one block for each 64-bit lane of `number`. Each word sits in the low half of its lane; the high half is
/// junk, which the widening multiply ignores.
template <class Lanes>
LEANOPS_INLINE Block<Lanes> philox_lanes(Key key, Lanes number) {
  const Lanes zero{};
  Lanes c0 = zero ^ key.offset, c1 = zero ^ (key.offset >> 32), c2 = number, c3 = number >> 32;
  uint64_t k0 = key.seed, k1 = key.seed >> 32;
#ifndef __CUDACC__
#pragma GCC unroll 10
#endif
  for (int round = 0; round < 10; ++round) {
    const Lanes first = multiply_low_halves(c0, 0xD2511F53U), second = multiply_low_halves(c2, 0xCD9E8D57U);
    c0 = (second >> 32) ^ (c1 ^ k0);
    c1 = second;
    c2 = (first >> 32) ^ (c3 ^ k1);
    c3 = first;
    k0 += 0x9E3779B9U;
    k1 += 0xBB67AE85U;
  }
  return {{c0, c1, c2, c3}};
}

/// The block whose counter is (key.offset, number).
LEANOPS_INLINE Block<uint32_t> philox(Key key, uint64_t number) {
#ifdef __CUDACC__
  const uint4 block = curand_Philox4x32_10(make_uint4(key.offset, key.offset >> 32, number, number >> 32),
                                           make_uint2(key.seed, key.seed >> 32));
  return {{block.x, block.y, block.z, block.w}};
#else
  const auto [words] = philox_lanes(key, number);
  return {{static_cast<uint32_t>(words[0]), static_cast<uint32_t>(words[1]), static_cast<uint32_t>(words[2]),
           static_cast<uint32_t>(words[3])}};
#endif
}

}  // namespace leanops::math
