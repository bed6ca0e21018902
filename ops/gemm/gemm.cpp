#include "ops/gemm/gemm.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>

#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/gemm/operands.h"

namespace leanops::ops::gemm {
namespace {

bool all_have(at::ScalarType dtype, at::TensorList tensors) {
  return std::all_of(tensors.begin(), tensors.end(), [&](const at::Tensor& t) { return t.scalar_type() == dtype; });
}

}  // namespace

// Matrix units want rows that start on 16 bytes, and without that cuBLAS takes five times as long. Padding costs a
// pass over the operands, which a small GEMM does not repay.
int64_t padded_width(int64_t width, int64_t rows, at::ScalarType dtype, at::Device device) {
  constexpr int64_t kSmallest = 128, kAlignment = 8;
  const bool has_matrix_units =
      c10::elementSize(dtype) == 2 || (dtype == at::kFloat && device.is_cuda() && internals::allows_tf32());
  if (!has_matrix_units || width % kAlignment == 0 || width < kSmallest || rows < kSmallest) return width;
  const int64_t step = width < kWide ? kAlignment : kWideAlignment;
  return (width + step - 1) / step * step;
}

void Gemm::check() const {
  const ReferenceOperand reference(kOp, "x", x);
  LEANOPS_CHECK_VALUE(x.dim() > 0, kOp, "x must have a dimension to multiply along, but it is 0-dim");
  LEANOPS_CHECK_VALUE(!weights.empty(), kOp, "there must be a weight, but got none");
  for (const at::Tensor& weight : weights) {
    check_floating(kOp, "weight", weight);
    reference.check_same_device("weight", weight);
    LEANOPS_CHECK_VALUE(weight.dim() == 2 && weight.sym_size(1) == x.sym_size(-1), kOp, "weight must be [out, ",
                        x.sym_size(-1), "] for x of shape ", x.sym_sizes(), ", but got ", weight.sym_sizes());
    LEANOPS_CHECK_TYPE(internals::autocast_dtype(weight) == dtype(), kOp, "weight must be ",
                       dtype_name(x.scalar_type()), " like x, but got ", dtype_name(weight.scalar_type()));
    check_storage(kOp, "weight", weight);
  }
  check_storage(kOp, "x", x);
}

at::ScalarType Gemm::dtype() const {
  return internals::autocast_dtype(x);
}

at::SymDimVector Gemm::shape() const {
  at::SymDimVector shape(x.sym_sizes());
  shape.back() = 0;
  for (const at::Tensor& weight : weights) shape.back() += weight.sym_size(0);
  return shape;
}

at::Tensor Gemm::definition(const OptionalTensor& bias) const {
  // Only for contiguous rows does torch add the bias before it rounds.
  return at::linear(x.dim() > 2 ? x.contiguous() : x, weights.size() == 1 ? weights[0] : at::cat(weights), bias);
}

at::Tensor Gemm::run(at::TensorList biases, Copies& copies) const {
  const at::ScalarType gemm_dtype = dtype();
  const internals::WithoutAutocast guard;
  const int64_t rows = row_count(x.sizes()), in = x.size(-1), out = total_rows(weights);
  const int64_t wide_in = padded_width(in, rows, gemm_dtype, x.device());
  const int64_t wide_out = padded_width(out, rows, gemm_dtype, x.device());

  Copier copier;
  const Matrices parts = matrices_of(weights);
  const bool joins = !biases.empty() || !are_read_apart(weights, gemm_dtype);
  const Matrix weight = joins ? copier.joined(parts, gemm_dtype, wide_out, wide_in) : Matrix{};
  if (!all_have(gemm_dtype, weights)) {
    copies.weight = wide_out == out && wide_in == in ? weight.holder : copier.joined(parts, gemm_dtype, out, in).holder;
  }
  const Matrix given = Matrix::of(x);
  if (x.scalar_type() != gemm_dtype) {
    copies.x = at::empty(x.sizes(), x.options().dtype(gemm_dtype));
    copier.add(given, Matrix::of(copies.x));
  }
  const Matrix matrix =
      copies.x.defined() && wide_in == in ? Matrix::of(copies.x) : copier.joined(given, gemm_dtype, rows, wide_in);
  at::Tensor bias = biases.empty() ? at::Tensor() : biases[0];
  if (bias.defined() && (bias.scalar_type() != gemm_dtype || bias.size(0) != wide_out)) {
    bias = at::empty({wide_out}, x.options().dtype(gemm_dtype));
    copier.add(matrices_of(biases, Matrix::column), Matrix::column(bias));
  }
  copier.run();
  const at::DimVector shape = with_width(x.sizes(), out);
  if (is_unread) return at::empty(shape, x.options().dtype(gemm_dtype));
  if (joins) return unpadded_gemm(matrix, weight.t(), bias, gemm_dtype, shape);
  at::Tensor result = at::empty(shape, x.options().dtype(gemm_dtype));
  for_each_weight(weights, Matrix::of(result),
                  [&](const Matrix& part, const Matrix& columns) { multiply_into(columns, matrix, part.t()); });
  return result;
}

at::Tensor stacked(at::TensorList parts, at::ScalarType dtype) {
  return (parts.size() == 1 ? parts[0] : at::cat(parts)).to(dtype);
}

GradDtype widest(c10::ArrayRef<GradDtype> dtypes) {
  GradDtype widest;
  for (const GradDtype& dtype : dtypes) {
    if (dtype) widest = c10::promoteTypes(*dtype, widest.value_or(*dtype));
  }
  return widest;
}

}  // namespace leanops::ops::gemm
