#pragma once

// Whatever an operand's dtype and strides, a kernel sees its span as whole vectors of one type. The common case is read
// in place; the rest goes through a buffer in the L1 cache.

#include <ATen/core/Tensor.h>

#include "ops/cpu/lanes.h"
#include "ops/cpu/spans.h"

namespace leanops::cpu::CPU_CAPABILITY {

/// An input, which may be missing.
struct Source {
  Source() : walk(Walk::standing_still()) {}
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
