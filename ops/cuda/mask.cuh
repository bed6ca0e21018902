#pragma once

// The mask of a pack, as eight bits: bit j is set if element j is kept.

#include "ops/cuda/walk.cuh"

namespace leanops::cuda {

LEANOPS_INLINE math::MaskRule rule_of(const MaskArgs& mask) {
  return {mask.stored_key ? *mask.stored_key : mask.rule.key, mask.rule.threshold};
}

/// Compares two 16-bit lanes an instruction: a lane is above the tie if adding the tie's complement carries out of it.
LEANOPS_INLINE uint32_t block_bits(const math::MaskRule& rule, uint64_t number) {
  constexpr uint32_t kOnes = 0x00010001, kLowBits = 0x7FFF7FFF;
  const math::Block<uint32_t> block = math::philox(rule.key, number);
  const uint32_t complement = ~(math::tie_of(rule) * kOnes);
  uint32_t carries[4], near_tie = 0;
#pragma unroll
  for (int w = 0; w < 4; ++w) {
    const uint32_t word = block.words[w], sum = (word & kLowBits) + (complement & kLowBits);
    carries[w] = (word & complement) | ((word | complement) & sum);
    near_tie |= sum ^ (sum + kOnes);  // the top bit flips if the low 15 bits tie
  }
  if (__builtin_expect((near_tie & ~kLowBits) != 0, 0)) return math::exact_keep_bits(rule, number);
  // Each lane's top byte, then those bytes' top bits.
  const uint32_t front = __byte_perm(carries[0], carries[1], 0x7531),
                 back = __byte_perm(carries[2], carries[3], 0x7531);
  return ((front >> 7 & 0x01010101) | (back >> 3 & 0x10101010)) * 0x01020408 >> 24;
}

/// Of eight consecutive mask indices.
LEANOPS_INLINE uint32_t run_bits(const math::MaskRule& rule, uint64_t index) {
  const int skipped = index % kPack;
  const uint32_t bits = block_bits(rule, index / kPack);
  return skipped == 0 ? bits : (bits | block_bits(rule, index / kPack + 1) << kPack) >> skipped & 0xFF;
}

/// Of any `count` flat positions, a run at a time. Out of line, to keep the kernels short.
static __device__ __noinline__ uint32_t gather_bits(const MaskArgs& mask, math::MaskRule rule, int64_t flat,
                                                    int count) {
  const int64_t stride = mask.walk.axes[0].stride;
  uint32_t bits = 0;
  int done = 0;
#pragma unroll 1
  do {
    const Place place = locate(mask.walk, flat + done);
    const uint32_t block = block_bits(rule, static_cast<uint64_t>(place.offset) / kPack);
    const int lane = place.offset & (kPack - 1);
    const int length = stride == 0 ? place.run : stride == 1 ? min(place.run, kPack - lane) : 1;
    const uint32_t piece = stride == 0 ? 0U - (block >> lane & 1) : block >> lane;
    bits |= (piece & ((1U << length) - 1)) << done;
    done += length;
  } while (done < count);
  return bits;
}

/// Of `count` flat positions. The bits above them are arbitrary.
template <class A>
LEANOPS_INLINE uint32_t pack_bits(const MaskArgs& mask, const math::MaskRule& rule, int64_t flat, int count) {
  const Place place = locate(mask.walk, flat);
  if (A::kRegular) return block_bits(rule, static_cast<uint64_t>(place.offset) / kPack);
  if (!mask.consecutive || place.run < count) return gather_bits(mask, rule, flat, count);
  return run_bits(rule, place.offset);
}

/// `scale` where kept and 0 where dropped.
template <class T>
LEANOPS_INLINE Pack<T> factors(const MaskArgs& mask, uint32_t bits) {
  const T scale = std::is_same_v<T, float> ? mask.float_scale : mask.scale;
  return Pack<T>::from([&](int j) { return bits >> j & 1 ? scale : T(0); });
}

}  // namespace leanops::cuda
