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

/// Returns by how many bytes `from` is past a 16-byte boundary wherever `to` is on one.
LEANOPS_INLINE int skew_between(const Buffer& from, const Buffer& to) {
  return (reinterpret_cast<uintptr_t>(from.data) - reinterpret_cast<uintptr_t>(to.data)) % 16;
}

/// A row as whole vectors from the start of a cache line on, and the edges before and after those.
class RowCut {
 public:
  struct Edge {
    int64_t column;
    int count;  // not above 0 if there is none
  };

  /// Each edge has at least `margin` elements, which is a vector at most.
  LEANOPS_INLINE RowCut(const Buffer& row, int64_t length, int margin) : length_(length) {
    constexpr uint32_t kLineBytes = 128;
    const uint32_t bytes_to_line = -reinterpret_cast<uintptr_t>(from_element(row, margin).data) % kLineBytes;
    head_ = min(int64_t{margin + bytes_to_line / bytes_of(row.dtype)}, length);
    vecs_ = max(length - head_ - margin, int64_t{0}) / kVecSize;
  }

  LEANOPS_INLINE int64_t vecs() const { return vecs_; }
  LEANOPS_INLINE int64_t column_of(int64_t vec) const { return head_ + vec * kVecSize; }

  /// Half a warp's vectors cover either edge.
  LEANOPS_INLINE Edge edge_of(int lane) const {
    const bool is_head = lane < kWarp / 2;
    const int64_t column = is_head ? lane * kVecSize : column_of(vecs_ + lane - kWarp / 2);
    return {column, vec_length<Scattered<float>>((is_head ? head_ : length_) - column)};
  }

 private:
  int64_t length_, head_, vecs_;
};

/// A vector that starts `skew` bytes after a 16-byte boundary, taken from the aligned loads that cover it. Neighbouring
/// threads share those, so the extra load hits the L1 cache.
template <class A>
class SkewedVec {
 public:
  LEANOPS_INLINE void load(const Buffer& from, int64_t offset, int skew) {
    if constexpr (A::kVectorized) {
      const Buffer aligned{static_cast<char*>(from.data) - skew, from.dtype};
      raw_ = A::load(aligned, offset, kVecSize);
      if (skew != 0) next_ = *A::quad_at(aligned, offset + kVecSize);
    } else {
      raw_ = A::load(from, offset, kVecSize);
    }
  }

  LEANOPS_INLINE typename A::Raw raw(int skew) const {
    if constexpr (A::kVectorized) {
      if (skew != 0 && A::kIs16Bit) return {shifted(raw_.front, next_, skew)};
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
