#pragma once

// Copies of matrices and GEMMs, below autograd. A small step is bound by the host, where each call to ATen counts,
// so a transpose is no tensor here, and on a GPU several copies are one launch.

#include <ATen/core/Tensor.h>

namespace leanops::ops::gemm {

struct Matrix {
  at::Tensor holder;  // whose first element is the matrix's
  int64_t rows, columns, row_stride, column_stride;

  /// Views a tensor as a matrix with a column for each index of the last dimension.
  static Matrix of(const at::Tensor& tensor);
  static Matrix column(const at::Tensor& vector) { return {vector, vector.size(0), 1, vector.stride(0), 1}; }

  Matrix t() const { return {holder, columns, rows, column_stride, row_stride}; }
  Matrix some_rows(int64_t first, int64_t count) const {
    return {tensor().narrow(0, first, count), count, columns, row_stride, column_stride};
  }
  Matrix some_columns(int64_t first, int64_t count) const { return t().some_rows(first, count).t(); }
  bool is_dense() const { return (column_stride == 1 || columns == 1) && (row_stride == columns || rows == 1); }
  at::ScalarType dtype() const { return holder.scalar_type(); }
  at::Tensor tensor() const;
};

using Matrices = c10::SmallVector<Matrix, 3>;

/// Fills `rows` rows of the dense matrix `to`, from row `top` on: `from` at their top left, and zeros elsewhere.
struct Copy {
  Matrix from, to;
  int64_t top, rows;
};

/// Gathers copies, to make them together.
class Copier {
 public:
  /// `to` gets the parts one below another, with zeros below and to the right.
  void add(c10::ArrayRef<Matrix> parts, const Matrix& to);

  /// Joins the parts in a new matrix, unless the one part is that already.
  Matrix joined(c10::ArrayRef<Matrix> parts, at::ScalarType dtype, int64_t rows, int64_t columns);

  /// The vector in this dtype, which is a copy unless it has that already.
  at::Tensor vector(const at::Tensor& from, at::ScalarType dtype);

  void run();

 private:
  c10::SmallVector<Copy, 8> copies_;
};

/// left times right, plus the bias if it is defined, in a dense tensor whose `shape` has as many elements.
at::Tensor multiply(const Matrix& left, const Matrix& right, const at::Tensor& bias, at::ScalarType dtype,
                    at::IntArrayRef shape);

/// left times right, plus `sums`: a fresh, dense tensor of the operands' dtype, which may become the result.
at::Tensor multiply_onto(const at::Tensor& sums, const Matrix& left, const Matrix& right);

/// Writes left times right to a fresh matrix with unbroken rows, or adds it there.
void multiply_into(const Matrix& to, const Matrix& left, const Matrix& right, bool adds = false);

/// Whether the tensor is not empty, and `stores_its_values`.
bool has_stored_elements(const at::Tensor& tensor);

/// The GPU's own ways, in cuda.cpp. Each returns false for what it leaves to ATen.
bool copy_on_cuda(c10::ArrayRef<Copy> copies);
bool multiply_on_cuda(const Matrix& to, const Matrix& left, const Matrix& right, const at::Tensor& bias, bool adds);

}  // namespace leanops::ops::gemm
