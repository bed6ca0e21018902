#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/gemm/operands.h"

namespace leanops::ops::gemm {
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

/// A padded copy of a head's whole gradient would raise a step's peak memory, so some columns are padded at a time.
int64_t columns_in_a_slice(int64_t rows) {
  constexpr int64_t kElements = int64_t{1} << 26;
  return std::max(kWide, kElements / rows / kWideAlignment * kWideAlignment);
}

OperandGradients gradients_in_slices(const SavedGemm& saved, const Matrix& grad, int64_t wide_out,
                                     at::IntArrayRef x_shape, GradDtype x_dtype, GradDtype weight_dtype) {
  const at::ScalarType dtype = grad.dtype();
  const auto empty = [&](int64_t rows, int64_t columns, at::ScalarType of) {
    return Matrix::of(at::empty({rows, columns}, grad.holder.options().dtype(of)));
  };
  const Matrix of_weight = weight_dtype ? empty(wide_out, saved.in, *weight_dtype) : Matrix{};
  OperandGradients results;
  for (int64_t first = 0, step = columns_in_a_slice(grad.rows); first < grad.columns; first += step) {
    const int64_t count = std::min(step, grad.columns - first), wide = std::min(step, wide_out - first);
    Copier copier;
    const Matrix slice = empty(grad.rows, wide, dtype);
    copier.add(grad.some_columns(first, count), slice);
    const Matrix weight =
        x_dtype ? copier.joined(Matrix::of(saved.weights[0]).some_rows(first, count), dtype, wide, saved.in) : Matrix{};
    copier.run();
    if (weight_dtype) multiply_into(of_weight.some_rows(first, wide), slice.t(), Matrix::of(*saved.x));
    if (results.x.defined()) {
      multiply_into(Matrix::of(results.x), slice, weight, /*adds=*/true);
    } else if (x_dtype) {
      results.x = multiply(slice, weight, {}, at::kFloat, x_shape);
    }
  }
  results.x = converted(results.x, x_dtype);
  if (weight_dtype) results.weight = of_weight.holder.narrow(0, 0, grad.columns);
  return results;
}

/// Only cuBLAS adds to its result for nothing.
bool may_add_to(const at::Tensor& pending, const at::Tensor& grad, at::ScalarType dtype) {
  return pending.defined() && pending.use_count() == 1 && is_kernel_readable(pending) && pending.storage().unique() &&
         pending.scalar_type() == dtype && pending.is_contiguous() && internals::may_bypass_aten_gemm(grad);
}

OperandGradients direct_gradients(const SavedGemm& saved, const at::Tensor& grad, GradDtype x_dtype,
                                  GradDtype weight_dtype, at::Tensor* pending) {
  const at::ScalarType dtype = grad.scalar_type();
  const int64_t rows = row_count(grad.sizes()), out = grad.size(-1);
  const int64_t wide_out = padded_width(out, rows, dtype, grad.device());
  const int64_t wide_in = padded_width(saved.in, rows, dtype, grad.device());
  const at::DimVector x_shape = with_width(grad.sizes(), saved.in);
  const Matrix given = Matrix::of(wide_out == out ? grad.contiguous() : grad);
  if (wide_out != out && out > columns_in_a_slice(rows) && saved.widths.empty() && wide_in == saved.in &&
      !saved.is_column_major) {
    return gradients_in_slices(saved, given, wide_out, x_shape, x_dtype, weight_dtype);
  }
  Copier copier;
  // Both GEMMs read it, so any copy that they need is made once.
  const Matrix upstream = copier.joined(given, dtype, rows, wide_out);
  const bool joins = x_dtype && !are_read_apart(saved.weights, dtype);
  const Matrix weight = joins ? copier.joined(matrices_of(saved.weights), dtype, wide_out, wide_in) : Matrix{};
  const Matrix x = weight_dtype ? copier.joined(Matrix::of(*saved.x), dtype, rows, wide_in) : Matrix{};
  copier.run();

  OperandGradients results;
  if (x_dtype && pending && wide_in == saved.in && may_add_to(*pending, grad, *x_dtype)) {
    results.x = std::move(*pending);
  }
  if (joins && results.x.defined()) {
    multiply_into(Matrix::of(results.x), upstream, weight, /*adds=*/true);
  } else if (joins) {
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
  const auto& [x, weights, is_unread] = gemm;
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
                                             c10::ArrayRef<GradDtype> wanted, at::Tensor* pending) const {
  const GradDtype x_dtype = wanted[0], weight_dtype = x ? widest(wanted.slice(1)) : std::nullopt;
  OperandGradients own;
  if (grad.defined() && (x_dtype || weight_dtype)) {
    check(grad);
    const internals::WithoutAutocast guard;
    const bool is_recorded = c10::GradMode::is_enabled() || !is_direct(grad);
    own = is_recorded ? gradients_by_definition(*this, grad, x_dtype, weight_dtype)
                      : direct_gradients(*this, grad, x_dtype, weight_dtype, pending);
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

}  // namespace leanops::ops::gemm
