#pragma once

// Row-major matrices of the compute type, their matmuls, and how they get in and out of a tensor's heads.

#include <c10/core/CPUAllocator.h>

#include "ops/common/torch_internals.h"
#include "ops/cpu/lanes.h"
#include "ops/cpu/spans.h"
#include "ops/scaled_dot_product_attention/sequences.h"

namespace leanops::cpu::CPU_CAPABILITY {

constexpr int64_t round_up(int64_t a, int64_t b) {
  return divide_up(a, b) * b;
}

using ops::attention::Extent;

/// A view.
template <class T>
struct Matrix {
  T* data;
  int64_t rows, columns, stride;

  T* operator[](int64_t row) const { return data + row * stride; }

  Matrix part(int64_t first_row, int64_t height, int64_t width) const {
    return {(*this)[first_row], height, width, stride};
  }
  Matrix part(int64_t height, int64_t width) const { return part(0, height, width); }

  void zero_from(int64_t first_row) const {
    for (int64_t row = first_row; row < rows; ++row) std::fill_n((*this)[row], columns, T{0});
  }
};

/// A matrix with its own memory, which starts undefined.
template <class T>
class Scratch : public Matrix<T> {
 public:
  Scratch(int64_t rows, int64_t columns) : Matrix<T>{nullptr, rows, columns, stride_for(columns)} {
    memory_ = c10::GetCPUAllocator()->allocate(rows * this->stride * sizeof(T));
    this->data = static_cast<T*>(memory_.get());
  }

 private:
  /// Whole cache lines, and an odd number for long rows, so that a column spreads over the cache's sets.
  static int64_t stride_for(int64_t columns) {
    constexpr int64_t line = 64 / sizeof(T);
    const int64_t lines = divide_up(columns, line);
    return (lines > 4 ? lines | 1 : lines) * line;
  }

  c10::DataPtr memory_;
};

enum class Into : bool { kOverwrite, kAdd };

/// c = a b, or c += a b.
template <class T>
void multiply(Into into, const Matrix<T>& c, const Matrix<T>& a, const Matrix<T>& b) {
  internals::small_gemm(c.rows, c.columns, a.columns, a.stride, b.stride, c.stride, into == Into::kAdd, a.data, b.data,
                        c.data);
}

template <class T>
void transpose(const Matrix<T>& to, const Matrix<T>& from) {
  at::vec::transpose_mxn<T>(from.data, from.stride, to.data, to.stride, static_cast<int>(from.rows),
                            static_cast<int>(from.columns));
}

template <class T>
void scale_row(T* row, int64_t count, T factor) {
  for (int64_t i = 0; i < count; ++i) row[i] *= factor;
}

/// The matrices of a tensor [..., heads, rows, columns], found by the number of a query head among all the batch's.
/// The tensor may broadcast along any dimension, and may have one head for each group of query's. Rows are named
/// by their positions, even if they are `packed`.
class Heads {
 public:
  Heads(const at::Tensor& tensor, at::IntArrayRef weights_shape, c10::ArrayRef<Extent> packed = {})
      : tensor_(tensor), weights_shape_(weights_shape), packed_(packed) {
    if (!tensor.defined()) return;
    row_stride_ = tensor.size(-2) == 1 ? 0 : tensor.stride(-2);
    column_stride_ = tensor.size(-1) == 1 ? 0 : tensor.stride(-1);
  }

  bool defined() const { return tensor_.defined(); }
  at::ScalarType dtype() const { return tensor_.scalar_type(); }
  int64_t column_stride() const { return column_stride_; }

  /// Returns the offset of a position, in elements.
  int64_t offset_of(int64_t head, int64_t row = 0, int64_t column = 0) const {
    int64_t offset = (packed_.empty() ? row : extent_of(head).row_at(row)) * row_stride_ + column * column_stride_;
    for (int64_t d = tensor_.dim() - 3; d >= 0; --d) {
      offset += head % weights_shape_[d] / (weights_shape_[d] / tensor_.size(d)) * tensor_.stride(d);
      head /= weights_shape_[d];
    }
    return offset;
  }

  /// Calls `body(row, elements)` for `count` rows from the given corner, counting them from 0.
  template <class Element, class Body>
  void for_each_row(int64_t head, int64_t first_row, int64_t first_column, int64_t count, const Body& body) const {
    Element* corner = nullptr;
    if constexpr (std::is_const_v<Element>) {
      corner = static_cast<Element*>(tensor_.const_data_ptr());
    } else {
      corner = static_cast<Element*>(tensor_.mutable_data_ptr());
    }
    corner += offset_of(head, first_row, first_column);
    for (int64_t row = 0; row < count; ++row) body(row, corner + row * row_stride_);
  }

  /// Rows past the head's last are zero.
  template <class T>
  void read(const Matrix<T>& to, int64_t head, int64_t first_row) const {
    const int64_t count = rows_from(head, first_row, to.rows);
    with_dtype(dtype(), [&](auto type) {
      for_each_row<const decltype(type)>(head, first_row, 0, count, [&](int64_t row, const auto* from) {
        convert(to[row], from, column_stride_, to.columns);
      });
    });
    to.zero_from(count);
  }

  /// Rows past the head's last are left out.
  template <class T>
  void write(int64_t head, int64_t first_row, const Matrix<T>& from) const {
    with_dtype(dtype(), [&](auto type) {
      using Element = decltype(type);
      for_each_row<Element>(head, first_row, 0, rows_from(head, first_row, from.rows), [&](int64_t row, Element* to) {
        if (column_stride_ == 1) return convert(to, from[row], 1, from.columns);
        for (int64_t i = 0; i < from.columns; ++i) to[i * column_stride_] = static_cast<Element>(from[row][i]);
      });
    });
  }

 private:
  const Extent& extent_of(int64_t head) const { return packed_[head / weights_shape_[1]]; }

  int64_t rows_from(int64_t head, int64_t first_row, int64_t most) const {
    return std::min(most, (packed_.empty() ? tensor_.size(-2) : extent_of(head).end) - first_row);
  }

  at::Tensor tensor_;
  at::IntArrayRef weights_shape_;
  c10::ArrayRef<Extent> packed_;
  int64_t row_stride_ = 0, column_stride_ = 0;
};

}  // namespace leanops::cpu::CPU_CAPABILITY
