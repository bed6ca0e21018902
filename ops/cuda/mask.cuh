#pragma once

// The mask of a pack: as factors, or as eight bits where it is put together from several blocks.

#include "ops/cuda/walk.cuh"

namespace leanops::cuda {

/// Read afresh for each block. Were it held, the compiler would spend twenty registers on its round keys.
LEANOPS_INLINE math::Key read_key(const math::Key* stored) {
  math::Key key;
  asm volatile("ld.global.u64 %0, [%2]; ld.global.u64 %1, [%2+8];" : "=&l"(key.seed), "=l"(key.offset) : "l"(stored));
  return key;
}

/// A key from the host comes with its round keys, which then cost neither an instruction nor a register.
LEANOPS_INLINE math::Block<uint32_t> philox(const MaskArgs& mask, const math::Key* stored, uint64_t number) {
  if (stored) return math::philox(read_key(stored), number);
  uint4 counter = math::counter_of(mask.rule.key, number);
#pragma unroll
  for (const auto& key : mask.round_keys) counter = _philox4x32round(counter, make_uint2(key[0], key[1]));
  return {{counter.x, counter.y, counter.z, counter.w}};
}

/// `choose(j, kept)` for each element of a block.
template <class T, class Choose>
LEANOPS_INLINE Pack<T> choose_by_block(const MaskArgs& mask, const math::Key* stored, uint64_t number,
                                       const Choose& choose) {
  const math::Block<uint32_t> block = philox(mask, stored, number);
  // Two 16-bit lanes an instruction. A half of `nearest` ends at zero if one of its lanes ties.
  uint32_t nearest = ~0U;
#pragma unroll
  for (const uint32_t word : block.words) nearest = __viaddmin_u16x2(word, mask.minus_ties, nearest);
  if (__builtin_expect(((nearest - 0x00010001U) & ~nearest & 0x80008000U) != 0, 0)) {
    math::Key key = stored ? read_key(stored) : mask.rule.key;
    asm volatile("" : "+l"(key.seed), "+l"(key.offset));  // keeps this rare work in its branch
    const uint32_t bits = math::exact_keep_bits({key, mask.rule.threshold}, number);
    return Pack<T>::from([&](int j) { return choose(j, (bits >> j & 1) != 0); });
  }
  return Pack<T>::from([&](int j) { return choose(j, block.words[j / 2] << (j % 2 ? 0 : 16) >= mask.high_tie); });
}

/// Bit j is set if element j is kept.
LEANOPS_INLINE uint32_t block_bits(const MaskArgs& mask, const math::Key* stored, uint64_t number) {
  return choose_by_block<uint32_t>(mask, stored, number, [](int j, bool kept) { return kept ? 1U << j : 0; }).sum();
}

/// Of eight consecutive mask indices.
LEANOPS_INLINE uint32_t run_bits(const MaskArgs& mask, uint64_t index) {
  const int skipped = index % kPack;
  const uint32_t bits = block_bits(mask, mask.stored_key, index / kPack);
  return skipped == 0 ? bits : (bits | block_bits(mask, mask.stored_key, index / kPack + 1) << kPack) >> skipped & 0xFF;
}

/// Of any `count` flat positions, a run at a time.
LEANOPS_INLINE uint32_t gather_bits(const MaskArgs& mask, const math::Key* stored, int64_t flat, int count) {
  const int64_t stride = mask.walk.axes[0].stride;
  uint32_t bits = 0;
  int done = 0;
  Place place{0, 0};
#pragma unroll 1
  do {
    if (place.run == 0) place = locate(mask.walk, flat + done);
    const uint32_t block = block_bits(mask, stored, static_cast<uint64_t>(place.offset) / kPack);
    const int lane = place.offset & (kPack - 1);
    const int length = stride == 0 ? place.run : stride == 1 ? min(place.run, kPack - lane) : 1;
    const uint32_t piece = stride == 0 ? 0U - (block >> lane & 1) : block >> lane;
    bits |= (piece & ((1U << length) - 1)) << done;
    done += length;
    place = {place.offset + length * stride, place.run - length};
  } while (done < count);
  return bits;
}

/// `scale` where kept and 0 where dropped.
template <class T>
LEANOPS_INLINE T factor(const MaskArgs& mask, bool kept) {
  const T scale = std::is_same_v<T, float> ? mask.float_scale : mask.scale;
  return kept ? scale : T(0);
}

template <class T>
LEANOPS_INLINE Pack<T> factors(const MaskArgs& mask, uint32_t bits) {
  return Pack<T>::from([&](int j) { return factor<T>(mask, bits >> j & 1); });
}

/// Of the block that starts at this mask index.
template <class T>
LEANOPS_INLINE Pack<T> block_factors(const MaskArgs& mask, uint64_t index) {
  return choose_by_block<T>(mask, mask.stored_key, index / kPack, [&](int, bool kept) { return factor<T>(mask, kept); });
}

/// Of `count` flat positions. The lanes above them are arbitrary.
template <class A, class T = typename A::Compute>
LEANOPS_INLINE Pack<T> pack_factors(const MaskArgs& mask, int64_t flat, int count) {
  if (A::kRegular) return block_factors<T>(mask, locate(mask.walk, flat).offset);
  return factors<T>(mask, gather_bits(mask, mask.stored_key, flat, count));
}

}  // namespace leanops::cuda
