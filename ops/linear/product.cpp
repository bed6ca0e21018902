#include "ops/linear/product.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>

#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/common/rows.h"
#include "ops/common/torch_internals.h"
#include "ops/linear/matrix.h"

namespace leanops::ops::linear {
namespace {

/// Matrix units want rows that start on 16 bytes, and without that cuBLAS takes five times as long. Padding costs a
/// pass over the operands, which a small product does not repay.
int64_t padded_width(int64_t width, int64_t rows, at::ScalarType dtype, at::Device device) {
  constexpr int64_t kSmallest = 128, kAlignment = 8, kWide = 1024, kWideAlignment = 64;
  const bool has_matrix_units =
      c10::elementSize(dtype) == 2 || (dtype == at::kFloat && device.is_cuda() && internals::allows_tf32());
  if (!has_matrix_units || width % kAlignment == 0 || width < kSmallest || rows < kSmallest) return width;
  const int64_t step = width < kWide ? kAlignment : kWideAlignment;
  return (width + step - 1) / step * step;
}

int64_t total_rows(at::TensorList parts) {
  int64_t rows = 0;
  for (const at::Tensor& part : parts) rows += part.size(0);
  return rows;
}

bool all_have(at::ScalarType dtype, at::TensorList tensors) {
  return std::all_of(tensors.begin(), tensors.end(), [&](const at::Tensor& t) { return t.scalar_type() == dtype; });
}

Matrices matrices_of(at::TensorList tensors, Matrix (*as_matrix)(const at::Tensor&) = Matrix::of) {
  Matrices matrices;
  for (const at::Tensor& tensor : tensors) matrices.push_back(as_matrix(tensor));
  return matrices;
}

at::DimVector with_width(at::IntArrayRef sizes, int64_t width) {
  at::DimVector shape(sizes);
  shape.back() = width;
  return shape;
}

/// The product without the padding of its operands, which leaves gaps between its rows.
at::Tensor unpadded_product(const Matrix& left, const Matrix& right, const at::Tensor& bias, at::ScalarType dtype,
                            at::IntArrayRef shape) {
  const int64_t rows = row_count(shape), columns = shape.back();
  if (rows == left.rows && columns == right.columns) return multiply(left, right, bias, dtype, shape);
  const at::Tensor whole = multiply(left, right, bias, dtype, {left.rows, right.columns});
  at::Tensor result = whole.narrow(0, 0, rows).narrow(1, 0, columns).view(shape);
  internals::count_writes_together(result, whole);
  return result;
}

struct OperandGradients {
  at::Tensor x, weight;
};

/// In ordinary calls, which can be differentiated or batched.
OperandGradients gradients_by_definition(const SavedProduct& saved, const at::Tensor& grad, WantedAs x_dtype,
                                         WantedAs weight_dtype) {
  const auto as_matrix = [](const at::Tensor& t) { return t.reshape({row_count(t.sizes()), t.size(-1)}); };
  OperandGradients out;
  if (x_dtype) out.x = grad.matmul(stacked(saved.weights, saved.dtype())).to(*x_dtype);
  if (weight_dtype) out.weight = as_matrix(grad).t().mm(as_matrix(*saved.x)).to(*weight_dtype);
  return out;
}

OperandGradients direct_gradients(const SavedProduct& saved, const at::Tensor& grad, WantedAs x_dtype,
                                  WantedAs weight_dtype) {
  const at::ScalarType dtype = grad.scalar_type();
  const int64_t rows = row_count(grad.sizes()), out = grad.size(-1);
  const int64_t wide_out = padded_width(out, rows, dtype, grad.device());
  const int64_t wide_in = padded_width(saved.in, rows, dtype, grad.device());
  Copier copier;
  // Both products read it, so any copy that they need is made once.
  const Matrix upstream = copier.joined(Matrix::of(wide_out == out ? grad.contiguous() : grad), dtype, rows, wide_out);
  const Matrix weight = x_dtype ? copier.joined(matrices_of(saved.weights), dtype, wide_out, wide_in) : Matrix{};
  const Matrix x = weight_dtype ? copier.joined(Matrix::of(*saved.x), dtype, rows, wide_in) : Matrix{};
  copier.run();

  OperandGradients results;
  if (x_dtype) results.x = unpadded_product(upstream, weight, {}, *x_dtype, with_width(grad.sizes(), saved.in));
  if (weight_dtype) {
    results.weight = saved.is_column_major ? unpadded_product(x.t(), upstream, {}, *weight_dtype, {saved.in, out}).t()
                                           : unpadded_product(upstream.t(), x, {}, *weight_dtype, {out, saved.in});
  }
  return results;
}

}  // namespace

void Product::check() const {
  const Leader leader(kOp, "x", x);
  LEANOPS_CHECK_VALUE(x.dim() > 0, kOp, "x must have a dimension to multiply along, but it is 0-dim");
  LEANOPS_CHECK_VALUE(!weights.empty(), kOp, "there must be a weight, but got none");
  for (const at::Tensor& weight : weights) {
    check_floating(kOp, "weight", weight);
    leader.check_same_device("weight", weight);
    LEANOPS_CHECK_VALUE(weight.dim() == 2 && weight.sym_size(1) == x.sym_size(-1), kOp, "weight must be [out, ",
                        x.sym_size(-1), "] for x of shape ", x.sym_sizes(), ", but got ", weight.sym_sizes());
    LEANOPS_CHECK_TYPE(internals::autocast_dtype(weight) == dtype(), kOp, "weight must be ",
                       dtype_name(x.scalar_type()), " like x, but got ", dtype_name(weight.scalar_type()));
    check_storage(kOp, "weight", weight);
  }
  check_storage(kOp, "x", x);
}

at::ScalarType Product::dtype() const {
  return internals::autocast_dtype(x);
}

at::SymDimVector Product::shape() const {
  at::SymDimVector shape(x.sym_sizes());
  shape.back() = 0;
  for (const at::Tensor& weight : weights) shape.back() += weight.sym_size(0);
  return shape;
}

at::Tensor Product::definition(const OptionalTensor& bias) const {
  // Only for contiguous rows does torch add the bias before it rounds.
  return at::linear(x.dim() > 2 ? x.contiguous() : x, weights.size() == 1 ? weights[0] : at::cat(weights), bias);
}

at::Tensor Product::run(at::TensorList biases, Copies& copies) const {
  const at::ScalarType narrow = dtype();
  const internals::WithoutAutocast guard;
  const int64_t rows = row_count(x.sizes()), in = x.size(-1), out = total_rows(weights);
  const int64_t wide_in = padded_width(in, rows, narrow, x.device());
  const int64_t wide_out = padded_width(out, rows, narrow, x.device());

  Copier copier;
  const Matrices parts = matrices_of(weights);
  const Matrix weight = copier.joined(parts, narrow, wide_out, wide_in);
  if (!all_have(narrow, weights)) {
    copies.weight = wide_out == out && wide_in == in ? weight.holder : copier.joined(parts, narrow, out, in).holder;
  }
  const Matrix given = Matrix::of(x);
  if (x.scalar_type() != narrow) {
    copies.x = at::empty(x.sizes(), x.options().dtype(narrow));
    copier.add(given, Matrix::of(copies.x));
  }
  const Matrix matrix =
      copies.x.defined() && wide_in == in ? Matrix::of(copies.x) : copier.joined(given, narrow, rows, wide_in);
  at::Tensor bias = biases.empty() ? at::Tensor() : biases[0];
  if (bias.defined() && (bias.scalar_type() != narrow || bias.size(0) != wide_out)) {
    bias = at::empty({wide_out}, x.options().dtype(narrow));
    copier.add(matrices_of(biases, Matrix::column), Matrix::column(bias));
  }
  copier.run();
  return unpadded_product(matrix, weight.t(), bias, narrow, with_width(x.sizes(), out));
}

SavedProduct SavedProduct::of(const Product& product, const Copies& copies) {
  const auto& [x, weights] = product;
  SavedProduct saved{};
  saved.in = x.size(-1);
  saved.dtype_id = static_cast<int64_t>(product.dtype());
  saved.is_column_major = weights.size() == 1 && !weights[0].is_contiguous() && weights[0].stride(0) == 1;
  if (x.requires_grad()) saved.weights = copies.weight.defined() ? Tensors{copies.weight} : weights;
  for (const at::Tensor& weight : weights) {
    if (weight.requires_grad()) saved.x = copies.x.defined() ? copies.x : x;
    if (weights.size() > 1) saved.widths.push_back(weight.size(0));
  }
  return saved;
}

void SavedProduct::check(const at::Tensor& grad) const {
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

std::vector<at::Tensor> SavedProduct::gradients(const at::Tensor& grad, const Copies& grad_copies,
                                                c10::ArrayRef<WantedAs> wanted) const {
  const WantedAs x_dtype = wanted[0], weight_dtype = x ? widest(wanted.slice(1)) : std::nullopt;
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

std::vector<at::Tensor> SavedProduct::parts_of(const at::Tensor& stacked) const {
  if (widths.empty()) return {stacked};
  return stacked.defined() ? stacked.split_with_sizes(widths) : std::vector<at::Tensor>(widths.size());
}

at::Tensor stacked(at::TensorList parts, at::ScalarType dtype) {
  return (parts.size() == 1 ? parts[0] : at::cat(parts)).to(dtype);
}

WantedAs widest(c10::ArrayRef<WantedAs> dtypes) {
  WantedAs widest;
  for (const WantedAs& dtype : dtypes) {
    if (dtype) widest = c10::promoteTypes(*dtype, widest.value_or(*dtype));
  }
  return widest;
}

}  // namespace leanops::ops::linear
