#pragma once

// Which elements a list of Philox blocks keeps, many blocks at a time.

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include <cstring>

#include "ops/math/mask.h"

namespace leanops::cpu::CPU_CAPABILITY {

#if defined(CPU_CAPABILITY_AVX512)
constexpr int kRegisterBytes = 64;
#elif defined(CPU_CAPABILITY_AVX2)
constexpr int kRegisterBytes = 32;
#else
constexpr int kRegisterBytes = 16;
#endif

using Words = uint64_t __attribute__((vector_size(kRegisterBytes)));

/// The one step that compilers don't vectorise well by themselves.
LEANOPS_INLINE Words widening_multiply(Words a, uint64_t b) {
  [[maybe_unused]] const Words factor = Words{} + b;
#if defined(CPU_CAPABILITY_AVX512)
  return Words(_mm512_mul_epu32(__m512i(a), __m512i(factor)));
#elif defined(CPU_CAPABILITY_AVX2)
  return Words(_mm256_mul_epu32(__m256i(a), __m256i(factor)));
#elif defined(__SSE2__)
  return Words(_mm_mul_epu32(__m128i(a), __m128i(factor)));
#else
  return (a & 0xFFFFFFFFU) * b;
#endif
}

/// Two registers, so that one's multiplies run while the other's are awaited.
struct Lanes {
  Words a, b;

  friend LEANOPS_INLINE Lanes operator^(const Lanes& x, const Lanes& y) { return {x.a ^ y.a, x.b ^ y.b}; }
  friend LEANOPS_INLINE Lanes operator^(const Lanes& x, uint64_t y) { return {x.a ^ y, x.b ^ y}; }
  friend LEANOPS_INLINE Lanes operator>>(const Lanes& x, int bits) { return {x.a >> bits, x.b >> bits}; }
  friend LEANOPS_INLINE Lanes multiply_low_halves(const Lanes& x, uint32_t y) {
    return {widening_multiply(x.a, y), widening_multiply(x.b, y)};
  }
};

constexpr int64_t kBatchBlocks = sizeof(Lanes) / sizeof(uint64_t);

/// A block's eight 16-bit lanes are two 64-bit halves. Comparing those in place and interleaving the verdicts costs
/// less than putting the lanes in order first.
struct Verdicts {
  using Halves = int16_t __attribute__((vector_size(kRegisterBytes)));

  /// Writes a byte for each element of a register of blocks, 0xFF if kept, and notes any tie.
  LEANOPS_INLINE void write(uint8_t* kept, Words w0, Words w1, Words w2, Words w3) {
    const Halves front = above(w0, w1), back = above(w2, w3);
#if defined(CPU_CAPABILITY_AVX512)
    const __m512i bytes = _mm512_shuffle_epi32(_mm512_packs_epi16(__m512i(front), __m512i(back)), _MM_PERM_DBCA);
#elif defined(CPU_CAPABILITY_AVX2)
    const __m256i bytes = _mm256_shuffle_epi32(_mm256_packs_epi16(__m256i(front), __m256i(back)), 0xD8);
#elif defined(__SSE2__)
    const __m128i bytes = _mm_shuffle_epi32(_mm_packs_epi16(__m128i(front), __m128i(back)), 0xD8);
#else
    uint8_t bytes[kRegisterBytes];
    for (int i = 0; i < kRegisterBytes; ++i) bytes[i] = (i % 8 < 4 ? front : back)[i / 8 * 4 + i % 4];
#endif
    std::memcpy(kept, &bytes, kRegisterBytes);
  }

  LEANOPS_INLINE Halves above(Words low, Words high) {
    // Flipping the top bit turns the signed comparison, which every level has, into an unsigned one.
    const auto draws = Halves(((low & 0xFFFFFFFFU) | high << 32) ^ 0x8000800080008000U);
    ties |= draws == tie;
    return draws > tie;
  }

  LEANOPS_INLINE bool any_tie() const {
    uint64_t any = 0;
    for (int i = 0; i < kRegisterBytes / 8; ++i) any |= Words(ties)[i];
    return any != 0;
  }

  Halves tie, ties{};
};

/// Writes eight bytes for each of `count` blocks, 0xFF where kept and 0 where dropped. `batch_at(i)` gives the numbers
/// of blocks i onwards. Works in whole batches, so `kept` needs that much room.
template <class BatchAt>
LEANOPS_INLINE void fill_kept(uint8_t* kept, const math::MaskRule rule, int64_t count, const BatchAt& batch_at) {
  Verdicts verdicts{Verdicts::Halves{} + static_cast<int16_t>(math::tie_of(rule) ^ 0x8000U)};
  for (int64_t i = 0; i < count; i += kBatchBlocks) {
    const auto [w] = math::philox_lanes(rule.key, batch_at(i));
    verdicts.write(kept + i * math::kBlockElements, w[0].a, w[1].a, w[2].a, w[3].a);
    verdicts.write(kept + i * math::kBlockElements + kRegisterBytes, w[0].b, w[1].b, w[2].b, w[3].b);
  }
  if (!verdicts.any_tie()) return;
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t bits = math::exact_keep_bits(rule, batch_at(i).a[0]);
    for (int lane = 0; lane < math::kBlockElements; ++lane) {
      kept[i * math::kBlockElements + lane] = bits >> lane & 1 ? 0xFF : 0;
    }
  }
}

}  // namespace leanops::cpu::CPU_CAPABILITY
