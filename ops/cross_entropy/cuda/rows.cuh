#pragma once

// Rows that start anywhere, as those of an odd vocabulary do, still move in aligned vectors.

#include "ops/cross_entropy/cuda/launch.h"
#include "ops/cuda/walk.cuh"

namespace leanops::cuda {

struct RowIndex {
  LEANOPS_INLINE RowIndex(int64_t row, const Divisor& length) : outer(row), inner(take_digit(outer, length)) {}

  LEANOPS_INLINE int64_t offset(const RowStrides& strides) const {
    return outer * strides.outer + inner * strides.inner;
  }

  int64_t outer, inner;
};

/// A buffer that starts at an element of another.
LEANOPS_INLINE Buffer from_element(const Buffer& buffer, int64_t offset) {
  return {address_of(buffer.data, buffer.dtype, offset), buffer.dtype};
}

/// By how many bytes `from` is past an aligned vector wherever `to` is on one.
LEANOPS_INLINE int skew_between(const Buffer& from, const Buffer& to) {
  return (reinterpret_cast<uintptr_t>(from.data) - reinterpret_cast<uintptr_t>(to.data)) % 16;
}

/// A row as whole packs from the start of a cache line on, and the edges before and after those.
class RowCut {
 public:
  struct Edge {
    int64_t column;
    int count;  // not above 0 if there is none
  };

  /// Each edge has at least `margin` elements, which is a pack at most.
  LEANOPS_INLINE RowCut(const Buffer& row, int64_t length, int margin) : length_(length) {
    constexpr uint32_t kLineBytes = 128;
    const uint32_t bytes_to_line = -reinterpret_cast<uintptr_t>(from_element(row, margin).data) % kLineBytes;
    head_ = min(int64_t{margin + bytes_to_line / bytes_of(row.dtype)}, length);
    packs_ = max(length - head_ - margin, int64_t{0}) / kPack;
  }

  LEANOPS_INLINE int64_t packs() const { return packs_; }
  LEANOPS_INLINE int64_t column_of(int64_t pack) const { return head_ + pack * kPack; }

  /// Half a warp's packs cover either edge.
  LEANOPS_INLINE Edge edge_of(int lane) const {
    const bool is_head = lane < kWarp / 2;
    const int64_t column = is_head ? lane * kPack : column_of(packs_ + lane - kWarp / 2);
    return {column, pack_length<Scattered<float>>((is_head ? head_ : length_) - column)};
  }

 private:
  int64_t length_, head_, packs_;
};

/// A pack that starts `skew` bytes after an aligned vector, taken from the vectors that cover it. Neighbouring threads
/// share those, so the L1 cache serves the extra load.
template <class A>
class SkewedPack {
 public:
  LEANOPS_INLINE void load(const Buffer& from, int64_t offset, int skew) {
    if constexpr (A::kPacked) {
      const Buffer aligned{static_cast<char*>(from.data) - skew, from.dtype};
      raw_ = A::load(aligned, offset, kPack);
      if (skew != 0) next_ = *A::vector_at(aligned, offset + kPack);
    } else {
      raw_ = A::load(from, offset, kPack);
    }
  }

  LEANOPS_INLINE typename A::Raw raw(int skew) const {
    if constexpr (A::kPacked) {
      if (skew != 0 && A::kNarrow) return {shifted(raw_.front, next_, skew)};
      if (skew != 0) return {shifted(raw_.front, raw_.back, skew), shifted(raw_.back, next_, skew)};
    }
    return raw_;
  }

 private:
  static LEANOPS_INLINE uint4 shifted(const uint4& a, const uint4& b, int bytes) {
    uint32_t words[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
#pragma unroll
    for (int w = 0; w < 6; ++w) words[w] = bytes & 8 ? words[w + 2] : words[w];
#pragma unroll
    for (int w = 0; w < 5; ++w) words[w] = bytes & 4 ? words[w + 1] : words[w];
    const auto word = [&](int w) { return __funnelshift_r(words[w], words[w + 1], bytes % 4 * 8); };
    return make_uint4(word(0), word(1), word(2), word(3));
  }

  typename A::Raw raw_{};
  uint4 next_{};
};

}  // namespace leanops::cuda
