#pragma once

// From a flat position of the output to the matching place in another operand.

#include "ops/cuda/access.cuh"

namespace leanops::cuda {

/// Returns the remainder, and leaves the quotient in `number`.
LEANOPS_INLINE int64_t take_digit(int64_t& number, const Divisor& base) {
  const auto quotient = static_cast<int64_t>((__umul64hi(number, base.magic) + number) >> base.shift);
  const int64_t digit = number - quotient * static_cast<int64_t>(base.value);
  number = quotient;
  return digit;
}

struct Place {
  int64_t offset;
  int run;  // how many positions from here, up to a vector, lie one innermost stride apart
};

struct SameRow {
  template <class Row>
  LEANOPS_INLINE Row operator()(Row row) const {
    return row;
  }
};

/// `row_of` maps the outermost coordinate of a walk that has several.
template <class Walk, class RowOf = SameRow>
LEANOPS_INLINE Place locate(const Walk& walk, int64_t flat, const RowOf& row_of = {}) {
  if (walk.kind == WalkKind::kDense) return {walk.start + flat, kVecSize};
  if (walk.kind == WalkKind::kMatrix) {
    const Divisor& width = walk.axes[0].size;
    const uint32_t position = flat, row = (__umulhi(position, width.short_magic) + position) >> width.shift;
    const uint32_t column = position - row * static_cast<uint32_t>(width.value);
    const auto along = [&](uint32_t steps, int axis) {
      return uint64_t{steps} * static_cast<uint32_t>(walk.axes[axis].stride);
    };
    return {static_cast<int64_t>(walk.start + along(column, 0) + along(row_of(row), 1)),
            static_cast<int>(min(static_cast<uint32_t>(width.value) - column, kVecSize))};
  }
  if (walk.rank == 1) return {walk.start + flat * walk.axes[0].stride, kVecSize};
  const int64_t column = take_digit(flat, walk.axes[0].size);
  const int64_t left = static_cast<int64_t>(walk.axes[0].size.value) - column;
  int64_t offset = walk.start + column * walk.axes[0].stride;
  int axis = 1;
#pragma unroll 1
  for (; axis < walk.rank - 1; ++axis) offset += take_digit(flat, walk.axes[axis].size) * walk.axes[axis].stride;
  return {offset + row_of(flat) * walk.axes[axis].stride, left < kVecSize ? static_cast<int>(left) : kVecSize};
}

template <class A>
LEANOPS_INLINE typename A::Raw load_operand(const Operand& from, int64_t flat, int count) {
  if (A::kRegular) return A::load(from.buffer, flat, count);
  const Place place = locate(from.walk, flat);
  if constexpr (A::kVectorized) {
    return A::load(from.buffer, place.offset, count);
  } else {
    if (place.run >= count) return A::load(from.buffer, place.offset, count, from.walk.axes[0].stride);
    // A rolled loop keeps this rare path small; shifting the lanes along keeps them in registers.
    typename A::Raw raw(0);
#pragma unroll 1
    for (int j = count - 1; j >= 0; --j) {
      const auto element = A::load_element(from.buffer, locate(from.walk, flat + j).offset);
      raw = A::Raw::from([&](int lane) { return lane == 0 ? element : raw[lane - 1]; });
    }
    return raw;
  }
}

/// For the bias, whose layout and dtype need not be those of the large operands.
template <class T>
LEANOPS_INLINE Vec<T> read_operand(const Operand& from, int64_t flat, int count) {
  using Elements = Scattered<T>;
  const Place place = locate(from.walk, flat);
  if constexpr (std::is_same_v<T, float>) {
    if (from.vectorized && count == kVecSize) return read<Vectorized<Access::kMixed>>(from.buffer, place.offset, count);
  }
  if (from.walk.axes[0].stride == 0 && place.run >= count) {
    return Vec<T>(
        Elements::upcast(from.buffer, typename Elements::Raw(Elements::load_element(from.buffer, place.offset)))[0]);
  }
  return Elements::upcast(from.buffer, load_operand<Elements>(from, flat, count));
}

}  // namespace leanops::cuda
