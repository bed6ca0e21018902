#include "ops/linear/product.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/mm.h>

#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/common/torch_internals.h"

namespace leanops::ops::linear {
namespace {

int64_t rows_in(const at::Tensor& tensor) {
  return c10::multiply_integers(tensor.sizes().slice(0, tensor.dim() - 1));
}

at::Tensor as_matrix(const at::Tensor& tensor) {
  return tensor.dim() == 2 ? tensor : tensor.reshape({rows_in(tensor), tensor.size(-1)});
}

/// Undoes `as_matrix`, for a matrix of any width.
at::Tensor shaped_like(const at::Tensor& like, const at::Tensor& matrix) {
  if (like.dim() == 2) return matrix;
  at::DimVector shape(like.sizes());
  shape.back() = matrix.size(1);
  return matrix.view(shape);
}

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

/// With zeros below and to the right.
at::Tensor padded(const at::Tensor& matrix, int64_t rows, int64_t columns) {
  const int64_t own_rows = matrix.size(0), own_columns = matrix.size(1);
  if (rows == own_rows && columns == own_columns) return matrix;
  const at::Tensor whole = at::empty({rows, columns}, matrix.options()), top = whole.narrow(0, 0, own_rows);
  top.narrow(1, 0, own_columns).copy_(matrix);
  if (columns > own_columns) top.slice(1, own_columns).zero_();
  if (rows > own_rows) whole.slice(0, own_rows).zero_();
  return whole;
}

at::Tensor unpadded(at::Tensor matrix, int64_t rows, int64_t columns) {
  if (matrix.size(0) != rows) matrix = matrix.narrow(0, 0, rows);
  return matrix.size(1) == columns ? matrix : matrix.narrow(1, 0, columns);
}

int64_t total_rows(at::TensorList parts) {
  int64_t rows = 0;
  for (const at::Tensor& part : parts) rows += part.size(0);
  return rows;
}

bool all_have(at::ScalarType dtype, at::TensorList tensors) {
  return std::all_of(tensors.begin(), tensors.end(), [&](const at::Tensor& t) { return t.scalar_type() == dtype; });
}

/// The products of one backward pass, which share the gradient's padded copy.
class Backward {
 public:
  explicit Backward(const at::Tensor& grad)
      : is_direct_(!c10::GradMode::is_enabled() && is_direct(grad)), grad_(as_matrix(grad)), out_(grad_.size(1)) {
    grad_ = padded(grad_, grad_.size(0), padded_width(out_)).contiguous();
  }

  at::Tensor of_x(const at::Tensor& weight, at::ScalarType dtype) const {
    const int64_t in = weight.size(1);
    return unpadded(multiply(grad_, padded(weight, grad_.size(1), padded_width(in)), dtype), grad_.size(0), in);
  }

  at::Tensor of_weight(const at::Tensor& x, bool is_column_major, at::ScalarType dtype) const {
    const int64_t in = x.size(-1);
    const at::Tensor rows = padded(as_matrix(x), grad_.size(0), padded_width(in));
    return unpadded(is_column_major ? multiply(rows.t(), grad_, dtype).t() : multiply(grad_.t(), rows, dtype), out_,
                    in);
  }

 private:
  int64_t padded_width(int64_t width) const {
    return is_direct_ ? linear::padded_width(width, grad_.size(0), grad_.scalar_type(), grad_.device()) : width;
  }

  at::Tensor multiply(const at::Tensor& left, const at::Tensor& right, at::ScalarType dtype) const {
    const bool widens = is_direct_ && dtype == at::kFloat && left.numel() > 0 && internals::can_widen_product(left);
    return widens ? at::mm(left, right, dtype) : at::mm(left, right).to(dtype);
  }

  bool is_direct_;  // Otherwise the calls are being differentiated or batched, and must be ordinary ones.
  at::Tensor grad_;
  int64_t out_;
};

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

at::Tensor Product::run(const OptionalTensor& bias, Copies& copies) const {
  const at::ScalarType narrow = dtype();
  const internals::WithoutAutocast guard;
  at::Tensor weight = stacked(weights, narrow);
  if (!all_have(narrow, weights)) copies.weight = weight;
  if (x.scalar_type() != narrow) copies.x = x.to(narrow, false, false, at::MemoryFormat::Contiguous);

  const int64_t rows = rows_in(x), out = weight.size(0);
  const int64_t in = padded_width(weight.size(1), rows, narrow, x.device());
  const at::Tensor matrix = padded(as_matrix(copies.x.defined() ? copies.x : x), rows, in);
  weight = padded(weight, padded_width(out, rows, narrow, x.device()), in).t();
  const auto padded_bias = [&] {
    return weight.size(1) == out ? *bias : padded(bias->unsqueeze(0), 1, weight.size(1))[0];
  };
  const at::Tensor product = bias ? at::addmm(padded_bias(), matrix, weight) : at::mm(matrix, weight);
  at::Tensor result = shaped_like(x, unpadded(product, rows, out));
  // Selective checkpointing may have kept the product, and must notice an edit of the result.
  internals::count_writes_together(result, product);
  return result;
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
  at::DimVector shape(grad.sizes());
  shape.back() = in;
  LEANOPS_CHECK_VALUE(x->sizes() == at::IntArrayRef(shape), kOp, "x must still be ", at::IntArrayRef(shape),
                      " in backward, but got ", x->sizes());
  check_storage(kOp, "x", *x);
}

std::vector<at::Tensor> SavedProduct::gradients(const at::Tensor& grad, const Copies& grad_copies,
                                                c10::ArrayRef<WantedAs> wanted) const {
  const WantedAs x_dtype = wanted[0], weight_dtype = widest(wanted.slice(1));
  at::Tensor grad_x, grad_weight;
  if (grad.defined() && (x_dtype || weight_dtype)) {
    check(grad);
    const internals::WithoutAutocast guard;
    const Backward backward(grad);
    if (x_dtype) grad_x = shaped_like(grad, backward.of_x(stacked(weights, dtype()), *x_dtype));
    if (x && weight_dtype) grad_weight = backward.of_weight(*x, is_column_major, *weight_dtype);
  }
  std::vector<at::Tensor> results = parts_of(sum_of(grad_weight, grad_copies.weight));
  results.insert(results.begin(), sum_of(grad_x, grad_copies.x));
  return results;
}

std::vector<at::Tensor> SavedProduct::parts_of(const at::Tensor& stacked) const {
  if (widths.empty()) return {stacked};
  return stacked.defined() ? stacked.split_with_sizes(widths) : std::vector<at::Tensor>(widths.size());
}

at::Tensor stacked(at::TensorList parts, at::ScalarType dtype) {
  if (parts.size() == 1) return parts[0].to(dtype);
  if (all_have(dtype, parts)) return at::cat(parts);
  if (c10::GradMode::is_enabled() || !is_direct(parts[0])) return at::cat(parts).to(dtype);
  at::DimVector shape(parts[0].sizes());
  shape[0] = total_rows(parts);
  const at::Tensor whole = at::empty(shape, parts[0].options().dtype(dtype));
  int64_t start = 0;
  for (const at::Tensor& part : parts) {
    whole.narrow(0, start, part.size(0)).copy_(part);
    start += part.size(0);
  }
  return whole;
}

WantedAs widest(c10::ArrayRef<WantedAs> dtypes) {
  WantedAs widest;
  for (const WantedAs& dtype : dtypes) {
    if (dtype) widest = c10::promoteTypes(*dtype, widest.value_or(*dtype));
  }
  return widest;
}

}  // namespace leanops::ops::linear
