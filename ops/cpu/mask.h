#pragma once

// The mask of a span, as one byte an element.

#include "ops/common/keys.h"
#include "ops/cpu/lanes.h"
#include "ops/cpu/philox.h"
#include "ops/cpu/spans.h"

namespace leanops::cpu::CPU_CAPABILITY {

struct MaskSource {
  MaskSource(const Mask& mask, const MemoryOrder& order)
      : drops(mask.drops()),
        rule{drops ? read_key(mask.key->contiguous()) : math::Key{}, math::threshold_of(mask.p)},
        scale(math::scale_of(mask.p)),
        walk(drops ? order.walk(mask) : Walk::standing_still()) {}

  bool drops;
  math::MaskRule rule;
  double scale;
  Walk walk;
};

/// `scale` where kept and 0 where dropped.
template <class T>
LEANOPS_INLINE Vec<T> factor_at(const uint8_t* kept, const Vec<T>& scale) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (sizeof(T) == 4) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(kept));
    return scale & Vec<T>(_mm512_castsi512_ps(_mm512_cvtepi8_epi32(bytes)));
  }
#elif defined(CPU_CAPABILITY_AVX2)
  if constexpr (sizeof(T) == 4) {
    return scale & Vec<T>(_mm256_castsi256_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(kept))));
  }
#endif
  at::vec::int_same_size_t<T> bits[Vec<T>::size()];
  for (int i = 0; i < Vec<T>::size(); ++i) bits[i] = -(kept[i] & 1);
  return scale & Vec<T>::loadu(bits);
}

class MaskReader {
 public:
  explicit MaskReader(const MaskSource& source) : source_(source), cursor_(source.walk) {}

  /// 0xFF for each kept element of the span and 0 for each dropped one.
  const uint8_t* read(int64_t flat, int64_t count) {
    if (!source_.drops) return span_;
    const int64_t index = cursor_.seek(flat);
    if (cursor_.stride() != 1 || cursor_.run() < count) return gather(flat, count);
    cursor_.advance(count);
    return read_indices(index, count);
  }

  int64_t index_at(int64_t flat) { return cursor_.seek(flat); }

  /// Makes the mask of up to a span of consecutive mask indices.
  const uint8_t* read_indices(uint64_t index, int64_t count) {
    const uint64_t first = index / kBlock, last = (index + count - 1) / kBlock;
    fill_kept(blocks_, source_.rule, static_cast<int64_t>(last - first + 1), [first](int64_t i) {
      Words ramp{};
      for (int lane = 0; lane < kBatchBlocks / 2; ++lane) ramp[lane] = lane;
      return Lanes{ramp + (first + i), ramp + (first + i + kBatchBlocks / 2)};
    });
    return blocks_ + index % kBlock;
  }

 private:
  static constexpr int kBlock = math::kBlockElements;
  static constexpr int64_t kMostBlocks = kSpan + kBatchBlocks;

  /// Lists the blocks that the span's runs touch, so that short runs still fill whole batches.
  const uint8_t* gather(int64_t flat, int64_t count) {
    const int64_t stride = cursor_.stride();
    int64_t blocks = 0, pieces = 0;
    const auto add_piece = [&](uint64_t index, int64_t distinct, int64_t length) {
      pieces_[pieces++] = {static_cast<int>(blocks * kBlock + index % kBlock), static_cast<int>(length)};
      for (uint64_t block = index / kBlock; block <= (index + distinct - 1) / kBlock; ++block)
        numbers_[blocks++] = block;
    };
    cursor_.for_each_run(flat, count, [&](int64_t /*done*/, int64_t index, int64_t length) {
      if (stride <= 1) return add_piece(index, stride == 0 ? 1 : length, length);
      for (int64_t i = 0; i < length; ++i) add_piece(index + i * stride, 1, 1);
    });
    fill_kept(blocks_, source_.rule, blocks, [this](int64_t i) {
      Lanes numbers;
      std::memcpy(&numbers, numbers_ + i, sizeof numbers);
      return numbers;
    });
    uint8_t* next = span_;
    for (int64_t i = 0; i < pieces; ++i) {
      const auto [start, length] = pieces_[i];
      next = stride == 1 ? std::copy_n(blocks_ + start, length, next) : std::fill_n(next, length, blocks_[start]);
    }
    return span_;
  }

  struct Piece {
    int start, length;
  };

  const MaskSource& source_;
  Cursor cursor_;
  alignas(64) uint8_t blocks_[kMostBlocks * kBlock]{};
  alignas(64) uint8_t span_[kSpan]{};
  uint64_t numbers_[kMostBlocks]{};
  Piece pieces_[kSpan]{};
};

}  // namespace leanops::cpu::CPU_CAPABILITY
