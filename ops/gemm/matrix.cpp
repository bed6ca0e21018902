#include "ops/gemm/matrix.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/mm.h>

#include "ops/common/devices.h"
#include "ops/common/private_op.h"
#include "ops/common/rows.h"
#include "ops/common/torch_internals.h"

namespace leanops::ops::gemm {
namespace {

void copy_by_aten(const Copy& copy) {
  const auto& [from, to, top, rows] = copy;
  at::Tensor part = to.tensor();
  if (rows != to.rows) part = part.narrow(0, top, rows);
  if (from.rows < rows) part.slice(0, from.rows).zero_();
  if (from.rows < rows) part = part.narrow(0, 0, from.rows);
  if (from.columns < to.columns) part.slice(1, from.columns).zero_();
  if (from.columns < to.columns) part = part.narrow(1, 0, from.columns);
  part.copy_(from.tensor());
}

at::Tensor multiply_by_aten(const at::Tensor& left, const at::Tensor& right, const at::Tensor& bias,
                            at::ScalarType dtype) {
  if (bias.defined()) return at::addmm(bias, left, right);
  const bool outputs_float32 = dtype == at::kFloat && left.numel() > 0 && internals::has_float32_gemm_output(left);
  return outputs_float32 ? at::mm(left, right, dtype) : at::mm(left, right).to(dtype);
}

at::Tensor with_shape(const at::Tensor& output, at::IntArrayRef shape) {
  at::Tensor result = output.sizes() == shape ? output : output.view(shape);
  // Selective checkpointing may have kept the GEMM's output, and must notice an edit of the result.
  internals::count_writes_together(result, output);
  return result;
}

}  // namespace

Matrix Matrix::of(const at::Tensor& tensor) {
  const int64_t rows = row_count(tensor.sizes()), columns = tensor.size(-1);
  if (tensor.is_contiguous()) return {tensor, rows, columns, columns, 1};
  const at::Tensor matrix = tensor.dim() == 2 ? tensor : tensor.reshape({rows, columns});
  return {matrix, rows, columns, matrix.stride(0), matrix.stride(1)};
}

at::Tensor Matrix::tensor() const {
  const std::array sizes{rows, columns}, strides{row_stride, column_stride};
  const bool is_holder = holder.sizes() == at::IntArrayRef(sizes) && holder.strides() == at::IntArrayRef(strides);
  return is_holder ? holder : holder.as_strided(sizes, strides);
}

void Copier::add(c10::ArrayRef<Matrix> parts, const Matrix& to) {
  int64_t top = 0;
  for (const Matrix& part : parts) {
    copies_.push_back({part, to, top, &part == &parts.back() ? to.rows - top : part.rows});
    top += part.rows;
  }
}

Matrix Copier::joined(c10::ArrayRef<Matrix> parts, at::ScalarType dtype, int64_t rows, int64_t columns) {
  const Matrix& first = parts[0];
  if (parts.size() == 1 && first.dtype() == dtype && first.rows == rows && first.columns == columns) return first;
  // A copy that transposes is slow.
  const bool is_column_major = parts.size() == 1 && first.row_stride == 1 && first.column_stride > 1;
  const std::array<int64_t, 2> strides{is_column_major ? 1 : columns, is_column_major ? rows : 1};
  Matrix to{at::empty_strided({rows, columns}, strides, first.holder.options().dtype(dtype)), rows, columns, strides[0],
            strides[1]};
  is_column_major ? add(first.t(), to.t()) : add(parts, to);
  return to;
}

at::Tensor Copier::vector(const at::Tensor& from, at::ScalarType dtype) {
  if (from.scalar_type() == dtype) return from;
  at::Tensor to = at::empty(from.sizes(), from.options().dtype(dtype));
  add(Matrix::column(from), Matrix::column(to));
  return to;
}

void Copier::run() {
  if constexpr (kWithCuda) {
    if (!copies_.empty() && copies_[0].to.holder.is_cuda() && copy_on_cuda(copies_)) copies_.clear();
  }
  for (const Copy& copy : copies_) copy_by_aten(copy);
  copies_.clear();
}

at::Tensor multiply(const Matrix& left, const Matrix& right, const at::Tensor& bias, at::ScalarType dtype,
                    at::IntArrayRef shape) {
  if constexpr (kWithCuda) {
    if (internals::may_bypass_aten_gemm(left.holder)) {
      at::Tensor output = at::empty(shape, left.holder.options().dtype(dtype));
      if (multiply_on_cuda(Matrix::of(output), left, right, bias, /*adds=*/false)) return output;
    }
  }
  return with_shape(multiply_by_aten(left.tensor(), right.tensor(), bias, dtype), shape);
}

at::Tensor multiply_onto(const at::Tensor& sums, const Matrix& left, const Matrix& right) {
  if constexpr (kWithCuda) {
    if (internals::may_bypass_aten_gemm(left.holder) &&
        multiply_on_cuda(Matrix::of(sums), left, right, {}, /*adds=*/true))
      return sums;
  }
  return with_shape(at::addmm(Matrix::of(sums).tensor(), left.tensor(), right.tensor()), sums.sizes());
}

void multiply_into(const Matrix& to, const Matrix& left, const Matrix& right, bool adds) {
  if constexpr (kWithCuda) {
    if (internals::may_bypass_aten_gemm(left.holder) && multiply_on_cuda(to, left, right, {}, adds)) return;
  }
  const at::Tensor output = multiply_by_aten(left.tensor(), right.tensor(), {}, to.dtype());
  adds ? to.tensor().add_(output) : to.tensor().copy_(output);
}

bool has_stored_elements(const at::Tensor& tensor) {
  return stores_its_values(tensor) && tensor.numel() > 0;
}

}  // namespace leanops::ops::gemm
