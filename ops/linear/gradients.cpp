#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/linear/operands.h"

namespace leanops::ops::linear {
namespace {

struct OperandGradients {
  at::Tensor x, weight;
};

/// In ordinary calls, which can be differentiated or batched.
OperandGradients gradients_by_definition(const SavedGemm& saved, const at::Tensor& grad, GradDtype x_dtype,
                                         GradDtype weight_dtype) {
  const auto as_matrix = [](const at::Tensor& t) { return t.reshape({row_count(t.sizes()), t.size(-1)}); };
  OperandGradients out;
  if (x_dtype) out.x = grad.matmul(stacked(saved.weights, saved.dtype())).to(*x_dtype);
  if (weight_dtype) out.weight = as_matrix(grad).t().mm(as_matrix(*saved.x)).to(*weight_dtype);
  return out;
}

/// A gradient of an odd width whose rows start aligned, as the loss gives it, is read where it lies. Only the last few
/// columns are copied and padded.
OperandGradients gradients_in_two_parts(const SavedGemm& saved, const Matrix& grad, at::IntArrayRef x_shape,
                                        GradDtype x_dtype, GradDtype weight_dtype) {
  const at::ScalarType dtype = grad.dtype();
  const int64_t even = grad.columns / kWideAlignment * kWideAlignment, rest = grad.columns - even;
  Copier copier;
  const Matrix head = grad.some_columns(0, even);
  const Matrix tail = copier.joined(grad.some_columns(even, rest), dtype, grad.rows, kWideAlignment);
  const Matrix weight = x_dtype ? Matrix::of(saved.weights[0]) : Matrix{};
  const Matrix tail_weight =
      x_dtype ? copier.joined(weight.some_rows(even, rest), dtype, kWideAlignment, saved.in) : Matrix{};
  copier.run();

  OperandGradients results;
  if (x_dtype) {
    results.x = multiply(tail, tail_weight, {}, *x_dtype, x_shape);
    multiply_into(Matrix::of(results.x), head, weight.some_rows(0, even), /*adds=*/true);
  }
  if (weight_dtype) {
    const Matrix x = Matrix::of(*saved.x);
    const Matrix padded =
        Matrix::of(at::empty({even + kWideAlignment, saved.in}, grad.holder.options().dtype(weight_dtype)));
    multiply_into(padded.some_rows(0, even), head.t(), x);
    multiply_into(padded.some_rows(even, kWideAlignment), tail.t(), x);
    results.weight = padded.holder.narrow(0, 0, grad.columns);
  }
  return results;
}

OperandGradients direct_gradients(const SavedGemm& saved, const at::Tensor& grad, GradDtype x_dtype,
                                  GradDtype weight_dtype) {
  const at::ScalarType dtype = grad.scalar_type();
  const int64_t rows = row_count(grad.sizes()), out = grad.size(-1);
  const int64_t wide_out = padded_width(out, rows, dtype, grad.device());
  const int64_t wide_in = padded_width(saved.in, rows, dtype, grad.device());
  const at::DimVector x_shape = with_width(grad.sizes(), saved.in);
  const Matrix given = Matrix::of(wide_out == out ? grad.contiguous() : grad);
  const bool has_padded_rows =
      wide_out != out && out >= kWide && given.column_stride == 1 && given.row_stride == wide_out;
  const bool weight_fits = !x_dtype || (saved.weights.size() == 1 && saved.weights[0].scalar_type() == dtype);
  if (has_padded_rows && weight_fits && wide_in == saved.in && !saved.is_column_major) {
    return gradients_in_two_parts(saved, given, x_shape, x_dtype, weight_dtype);
  }
  Copier copier;
  // Both GEMMs read it, so any copy that they need is made once.
  const Matrix upstream = copier.joined(given, dtype, rows, wide_out);
  const bool joins = x_dtype && !are_read_apart(saved.weights, dtype);
  const Matrix weight = joins ? copier.joined(matrices_of(saved.weights), dtype, wide_out, wide_in) : Matrix{};
  const Matrix x = weight_dtype ? copier.joined(Matrix::of(*saved.x), dtype, rows, wide_in) : Matrix{};
  copier.run();

  OperandGradients results;
  if (joins) {
    results.x = unpadded_gemm(upstream, weight, {}, *x_dtype, x_shape);
  } else if (x_dtype) {
    for_each_weight(saved.weights, upstream, [&](const Matrix& part, const Matrix& columns) {
      if (results.x.defined()) return multiply_into(Matrix::of(results.x), columns, part, /*adds=*/true);
      results.x = multiply(columns, part, {}, *x_dtype, x_shape);
    });
  }
  if (weight_dtype) {
    results.weight = saved.is_column_major ? unpadded_gemm(x.t(), upstream, {}, *weight_dtype, {saved.in, out}).t()
                                           : unpadded_gemm(upstream.t(), x, {}, *weight_dtype, {out, saved.in});
  }
  return results;
}

}  // namespace

SavedGemm SavedGemm::of(const Gemm& gemm, const Copies& copies) {
  const auto& [x, weights] = gemm;
  SavedGemm saved{};
  saved.in = x.size(-1);
  saved.dtype_id = static_cast<int64_t>(gemm.dtype());
  saved.is_column_major = weights.size() == 1 && !weights[0].is_contiguous() && weights[0].stride(0) == 1;
  if (x.requires_grad()) saved.weights = copies.weight.defined() ? Tensors{copies.weight} : weights;
  for (const at::Tensor& weight : weights) {
    if (weight.requires_grad()) saved.x = copies.x.defined() ? copies.x : x;
    if (weights.size() > 1) saved.widths.push_back(weight.size(0));
  }
  return saved;
}

void SavedGemm::check(const at::Tensor& grad) const {
  check_storage(kOp, "the gradient", grad);
  for (const at::Tensor& weight : weights) {
    LEANOPS_CHECK_VALUE(weight.dim() == 2 && weight.size(1) == in, kOp, "weight must still be [out, ", in,
                        "] in backward, but got ", weight.sizes());
    check_storage(kOp, "weight", weight);
  }
  LEANOPS_CHECK_VALUE(weights.empty() || total_rows(weights) == grad.size(-1), kOp, "weight must still have ",
                      grad.size(-1), " rows in backward, but got ", total_rows(weights));
  if (!x) return;
  const at::DimVector shape = with_width(grad.sizes(), in);
  LEANOPS_CHECK_VALUE(x->sizes() == at::IntArrayRef(shape), kOp, "x must still be ", at::IntArrayRef(shape),
                      " in backward, but got ", x->sizes());
  check_storage(kOp, "x", *x);
}

std::vector<at::Tensor> SavedGemm::gradients(const at::Tensor& grad, const Copies& grad_copies,
                                             c10::ArrayRef<GradDtype> wanted) const {
  const GradDtype x_dtype = wanted[0], weight_dtype = x ? widest(wanted.slice(1)) : std::nullopt;
  OperandGradients own;
  if (grad.defined() && (x_dtype || weight_dtype)) {
    check(grad);
    const internals::WithoutAutocast guard;
    const bool is_recorded = c10::GradMode::is_enabled() || !is_direct(grad);
    own = (is_recorded ? gradients_by_definition : direct_gradients)(*this, grad, x_dtype, weight_dtype);
  }
  std::vector<at::Tensor> results = parts_of(sum_of(own.weight, grad_copies.weight));
  results.insert(results.begin(), sum_of(own.x, grad_copies.x));
  return results;
}

std::vector<at::Tensor> SavedGemm::parts_of(const at::Tensor& stacked) const {
  if (widths.empty()) return {stacked};
  if (!stacked.defined()) return std::vector<at::Tensor>(widths.size());
  // The user may edit each gradient in place, so none is a view to autograd, and each counts its own writes.
  if (!c10::GradMode::is_enabled() && is_direct(stacked)) return stacked.unsafe_split_with_sizes(widths);
  std::vector<at::Tensor> parts = stacked.split_with_sizes(widths);
  for (at::Tensor& part : parts) part = part.clone();
  return parts;
}

}  // namespace leanops::ops::linear
