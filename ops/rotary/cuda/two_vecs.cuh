#pragma once

// A thread's part of a head: two vectors, which hold both channels of eight pairs.

#include "ops/cuda/walk.cuh"
#include "ops/math/rotary.h"
#include "ops/rotary/cuda/launch.h"

namespace leanops::cuda {

/// Where a thread's two vectors lie in a row. The second may be empty.
struct Channels {
  int64_t front, back;
  int front_count, back_count;
};

template <class A>
struct TwoVecs {
  using Values = math::Pairs<Vec<typename A::Compute>>;

  LEANOPS_INLINE void load(const Buffer& from, int64_t row, const Channels& at) {
    front = A::load(from, row + at.front, at.front_count);
    if (at.back_count > 0) back = A::load(from, row + at.back, at.back_count);
  }

  LEANOPS_INLINE void store(const Buffer& to, int64_t row, const Channels& at) const {
    A::store(to, row + at.front, at.front_count, front);
    if (at.back_count > 0) A::store(to, row + at.back, at.back_count, back);
  }

  LEANOPS_INLINE Values pairs(const Buffer& from, bool interleaved) const {
    const auto a = A::upcast(from, front), b = A::upcast(from, back);
    if (!interleaved) return {a, b};
    const auto every_second = [&](int start) {
      return Vec<typename A::Compute>::from(
          [&](int j) { return (j < kVecSize / 2 ? a : b)[(2 * j + start) % kVecSize]; });
    };
    return {every_second(0), every_second(1)};
  }

  LEANOPS_INLINE void assign(const Buffer& to, const Values& pairs, bool interleaved) {
    const auto interleave = [&](int start) {
      return Vec<typename A::Compute>::from([&](int j) { return (j % 2 ? pairs.second : pairs.first)[start + j / 2]; });
    };
    if (interleaved) {
      front = A::round(to, interleave(0));
      back = A::round(to, interleave(kVecSize / 2));
    } else {
      front = A::round(to, pairs.first);
      back = A::round(to, pairs.second);
    }
  }

  typename A::Raw front{}, back{};
};

LEANOPS_INLINE int64_t row_at(const HeadRows& rows, int64_t batch, int64_t head, int64_t position) {
  return batch * rows.batch + head * rows.head + position * rows.position;
}

}  // namespace leanops::cuda
