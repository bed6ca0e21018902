#pragma once

// How a GEMM's weights are joined and padded, in either direction.

#include "ops/common/rows.h"
#include "ops/common/torch_internals.h"
#include "ops/gemm/gemm.h"
#include "ops/gemm/matrix.h"

namespace leanops::ops::gemm {

inline int64_t total_rows(at::TensorList parts) {
  int64_t rows = 0;
  for (const at::Tensor& part : parts) rows += part.size(0);
  return rows;
}

inline Matrices matrices_of(at::TensorList tensors, Matrix (*as_matrix)(const at::Tensor&) = Matrix::of) {
  Matrices matrices;
  for (const at::Tensor& tensor : tensors) matrices.push_back(as_matrix(tensor));
  return matrices;
}

/// Runs a GEMM on padded operands, and returns a view of its output without the padding, so its rows may be strided.
inline at::Tensor unpadded_gemm(const Matrix& left, const Matrix& right, const at::Tensor& bias, at::ScalarType dtype,
                                at::IntArrayRef shape) {
  const int64_t rows = row_count(shape), columns = shape.back();
  if (rows == left.rows && columns == right.columns) return multiply(left, right, bias, dtype, shape);
  const at::Tensor whole = multiply(left, right, bias, dtype, {left.rows, right.columns});
  at::Tensor result = whole.narrow(0, 0, rows).narrow(1, 0, columns).view(shape);
  internals::count_writes_together(result, whole);
  return result;
}

/// Joining weights spares launches but copies them, which on a GPU costs more once they have more elements than this.
constexpr int64_t kLargestJoined = int64_t{1} << 21;

/// Whether each weight gets a GEMM of its own.
inline bool are_read_apart(at::TensorList weights, at::ScalarType dtype) {
  const auto stands_alone = [&](const at::Tensor& weight) {
    return weight.is_cuda() && weight.numel() > kLargestJoined && weight.scalar_type() == dtype &&
           weight.size(0) % kWideAlignment == 0 && weight.size(1) % kWideAlignment == 0;
  };
  return weights.size() > 1 && std::all_of(weights.begin(), weights.end(), stands_alone) &&
         internals::may_bypass_aten_gemm(weights[0]);
}

/// Calls `body(weight, columns)` with the columns of `wide` that belong to each weight.
template <class Body>
void for_each_weight(at::TensorList weights, const Matrix& wide, const Body& body) {
  int64_t first = 0;
  for (const at::Tensor& weight : weights) {
    body(Matrix::of(weight), wide.some_columns(first, weight.size(0)));
    first += weight.size(0);
  }
}

}  // namespace leanops::ops::gemm
