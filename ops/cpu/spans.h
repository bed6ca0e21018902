#pragma once

// Kernels work on spans: short runs of flat positions. Whatever an operand's dtype and strides, a kernel sees its span
// as whole vectors of one type. The common case is read in place; the rest goes through a buffer in the L1 cache.

#include <ATen/core/Tensor.h>

#include "ops/cpu/lanes.h"
#include "ops/layout.h"

namespace leanops::cpu::CPU_CAPABILITY {

constexpr int64_t kSpan = 256;

/// The fewest elements worth a thread, as in ATen.
constexpr int64_t kGrain = 32768;

constexpr int64_t divide_up(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

template <class Body>
LEANOPS_INLINE void for_each_span(int64_t begin, int64_t end, const Body& body) {
  for (int64_t flat = begin; flat < end; flat += kSpan) body(flat, std::min(kSpan, end - flat));
}

/// Starts fetching the memory that follows a span, which would otherwise sit idle while the next mask is made.
template <bool kForWriting, class T>
LEANOPS_INLINE void prefetch_after(const T* span) {
  constexpr int64_t kLine = 64 / sizeof(T);
  for (int64_t i = 0; i < kSpan; i += kLine) __builtin_prefetch(span + kSpan + i, kForWriting);
}

/// A position along a Walk. Moving on to the next span, or the next row, needs no division.
class Cursor {
 public:
  explicit Cursor(const Walk& walk) : walk_(walk), inner_(walk.axes[0]) { locate(0); }

  int64_t stride() const { return inner_.stride; }

  LEANOPS_INLINE int64_t seek(int64_t flat) {
    if (flat != flat_) locate(flat);
    return row_offset_ + column_ * inner_.stride;
  }

  /// How many positions, from the one sought, lie `stride()` apart.
  int64_t run() const { return inner_.size - column_; }

  /// Calls `body(done, offset, length)` for each such run of the `count` positions from `flat`.
  template <class Body>
  LEANOPS_INLINE void for_each_run(int64_t flat, int64_t count, const Body& body) {
    for (int64_t done = 0; done < count;) {
      const int64_t offset = seek(flat + done), length = std::min(run(), count - done);
      body(done, offset, length);
      advance(length);
      done += length;
    }
  }

  /// Moves at most `run()` positions.
  LEANOPS_INLINE void advance(int64_t count) {
    flat_ += count;
    column_ += count;
    if (column_ < inner_.size) return;
    if (--rows_left_ <= 0) return locate(flat_);
    column_ = 0;
    row_offset_ += walk_.axes[1].stride;
  }

 private:
  void locate(int64_t flat) {
    flat_ = flat;
    column_ = flat % inner_.size;
    row_offset_ = walk_.start;
    rows_left_ = 0;
    int64_t rest = flat / inner_.size;
    for (size_t a = 1; a < walk_.axes.size(); ++a) {
      const auto [size, stride] = walk_.axes[a];
      if (a == 1) rows_left_ = size - rest % size;
      row_offset_ += rest % size * stride;
      rest /= size;
    }
  }

  const Walk& walk_;
  Axis inner_;
  int64_t flat_ = 0, column_ = 0, row_offset_ = 0, rows_left_ = 0;
};

/// An input, which may be missing.
struct Source {
  Source() : walk{0, {{1, 0}}} {}
  Source(const at::Tensor& tensor, Walk walk)
      : data(tensor.const_data_ptr()), dtype(tensor.scalar_type()), walk(std::move(walk)) {}
  Source(const at::Tensor& tensor, const MemoryOrder& order)
      : Source(tensor.defined() ? Source(tensor, order.walk(tensor)) : Source()) {}

  const void* data = nullptr;
  at::ScalarType dtype = at::kFloat;
  Walk walk;
};

template <class T>
class Reader {
 public:
  explicit Reader(const Source& source) : source_(source), cursor_(source.walk) {}

  /// The span, padded with zeros to whole steps. A missing input reads as zeros.
  LEANOPS_INLINE const T* read(int64_t flat, int64_t count) {
    if (!source_.data) return buffer_;
    const int64_t offset = cursor_.seek(flat);
    const bool in_place = source_.dtype == c10::CppTypeToScalarType<T>::value && cursor_.stride() == 1 &&
                          cursor_.run() >= count && count % kStep<T> == 0;
    if (!in_place) return gather(flat, count);
    cursor_.advance(count);
    return static_cast<const T*>(source_.data) + offset;
  }

 private:
  const T* gather(int64_t flat, int64_t count) {
    with_dtype(source_.dtype, [&](auto type) {
      cursor_.for_each_run(flat, count, [&](int64_t done, int64_t offset, int64_t length) {
        convert(buffer_ + done, static_cast<const decltype(type)*>(source_.data) + offset, cursor_.stride(), length);
      });
    });
    std::fill(buffer_ + count, buffer_ + divide_up(count, kStep<T>) * kStep<T>, T(0));
    return buffer_;
  }

  const Source& source_;
  Cursor cursor_;
  alignas(64) T buffer_[kSpan]{};
};

/// A dense output, which may be unwanted.
struct Target {
  explicit Target(const at::Tensor& tensor)
      : data(tensor.defined() ? tensor.mutable_data_ptr() : nullptr),
        dtype(tensor.defined() ? tensor.scalar_type() : at::kFloat) {}

  template <class T>
  void write(int64_t flat, const T* values, int64_t count) const {
    if (data)
      with_dtype(dtype, [&](auto type) { convert(static_cast<decltype(type)*>(data) + flat, values, 1, count); });
  }

  void* data;
  at::ScalarType dtype;
};

/// Has `fill(T*)` write a span as whole steps.
template <class T, class Fill>
LEANOPS_INLINE void write_span(const Target& target, int64_t flat, int64_t count, const Fill& fill) {
  alignas(64) T buffer[kSpan];
  const bool in_place = target.data && target.dtype == c10::CppTypeToScalarType<T>::value && count % kStep<T> == 0;
  fill(in_place ? static_cast<T*>(target.data) + flat : buffer);
  if (!in_place) target.write(flat, buffer, count);
}

}  // namespace leanops::cpu::CPU_CAPABILITY
