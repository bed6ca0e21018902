#include "ops/scaled_dot_product_attention/operands.h"

#include "ops/common/checks.h"

namespace leanops::ops::attention {
namespace {

constexpr int64_t kHeads = -3;

/// As in broadcasting, a missing dimension has size 1. `dim` is negative.
c10::SymInt size_or_one(const at::Tensor& tensor, int64_t dim) {
  return -dim <= tensor.dim() ? tensor.sym_size(dim) : 1;
}

bool is_one(const c10::SymInt& size) {
  return TORCH_GUARD_OR_FALSE(size.sym_eq(1));
}

void check_beside_query(const char* name, const at::Tensor& tensor, const at::Tensor& query) {
  check_supported(kOp, name, tensor);
  LEANOPS_CHECK_VALUE(tensor.device() == query.device(), kOp, name, " is on ", tensor.device(), ", but query is on ",
                      query.device());
}

void check_matrices(const char* name, const at::Tensor& tensor, const at::Tensor& query) {
  check_beside_query(name, tensor, query);
  check_floating(kOp, name, tensor.scalar_type());
  LEANOPS_CHECK_TYPE(tensor.scalar_type() == query.scalar_type(), kOp, name, " must be ",
                     dtype_name(query.scalar_type()), " like query, but got ", dtype_name(tensor.scalar_type()));
  LEANOPS_CHECK_VALUE(tensor.dim() >= 2, kOp, name, " must have at least 2 dimensions, but its shape is ",
                      tensor.sym_sizes());
}

void check_grouped_heads(const char* name, const at::Tensor& tensor, const at::Tensor& query) {
  LEANOPS_CHECK_VALUE(tensor.dim() >= 3 && query.dim() >= 3, kOp,
                      "enable_gqa needs a dimension of heads, but query is ", query.sym_sizes(), " and ", name, " is ",
                      tensor.sym_sizes());
  const c10::SymInt heads = tensor.sym_size(kHeads), query_heads = query.sym_size(kHeads);
  LEANOPS_CHECK_VALUE(heads == query_heads || (heads > 0 && query_heads % heads == 0), kOp, name, " has ", heads,
                      " heads, which must divide query's ", query_heads);
}

c10::SymInt broadcast_size(const Operands& operands, int64_t dim) {
  const auto& [query, key, value, attn_mask, padding, sequences] = operands;
  c10::SymInt size = size_or_one(query, dim);
  for (const c10::SymInt& other : {size_or_one(key, dim), size_or_one(value, dim)}) {
    if (is_one(size)) size = other;
    LEANOPS_CHECK_VALUE(is_one(other) || other == size, kOp, "query ", query.sym_sizes(), ", key ", key.sym_sizes(),
                        " and value ", value.sym_sizes(), " do not broadcast along dim ", dim,
                        dim == kHeads ? "; heads that share a key need enable_gqa" : "");
  }
  return size;
}

void check_broadcasts(const char* name, const at::Tensor& mask, c10::SymIntArrayRef weights_shape) {
  const auto fits = [](const c10::SymInt& size, const c10::SymInt& whole) { return is_one(size) || size == whole; };
  const c10::SymIntArrayRef shape = mask.sym_sizes();
  LEANOPS_CHECK_VALUE(
      shape.size() <= weights_shape.size() && std::equal(shape.rbegin(), shape.rend(), weights_shape.rbegin(), fits),
      kOp, name, " must broadcast to the weights' shape ", weights_shape, ", but got ", shape);
}

void check_attn_mask(const at::Tensor& attn_mask, const at::Tensor& query, c10::SymIntArrayRef weights_shape) {
  check_beside_query("attn_mask", attn_mask, query);
  const at::ScalarType dtype = attn_mask.scalar_type();
  LEANOPS_CHECK_TYPE(dtype == at::kBool || dtype == at::kFloat || dtype == query.scalar_type(), kOp,
                     "attn_mask must be bool, float32 or of query's dtype (", dtype_name(query.scalar_type()),
                     "), but got ", dtype_name(dtype));
  check_broadcasts("attn_mask", attn_mask, weights_shape);
}

void check_padding(const Operands& operands, c10::SymIntArrayRef weights_shape) {
  check_beside_query("padding", *operands.padding, operands.query);
  const bool is_beside_bias = operands.attn_mask && operands.attn_mask->is_floating_point();
  LEANOPS_CHECK_TYPE(operands.padding->scalar_type() == at::kBool && is_beside_bias, kOp,
                     "padding must be bool, beside an additive attn_mask, but got ",
                     dtype_name(operands.padding->scalar_type()));
  check_broadcasts("padding", *operands.padding, weights_shape);
}

/// Takes all but the last `own` sizes from `shape`.
at::Tensor expanded(const at::Tensor& tensor, c10::SymIntArrayRef shape, int64_t own) {
  at::SymDimVector sizes(shape);
  for (int64_t dim = -own; dim < 0; ++dim) sizes.end()[dim] = size_or_one(tensor, dim);
  return tensor.sym_sizes() == c10::SymIntArrayRef(sizes) ? tensor : tensor.expand_symint(sizes);
}

}  // namespace

at::SymDimVector checked_weights_shape(const Operands& operands, bool enable_gqa) {
  const auto& [query, key, value, attn_mask, padding, sequences] = operands;
  check_matrices("query", query, query);
  check_matrices("key", key, query);
  check_matrices("value", value, query);
  LEANOPS_CHECK_VALUE(key.sym_size(-1) == query.sym_size(-1), kOp, "key must be as wide as query ", query.sym_sizes(),
                      ", but got ", key.sym_sizes());
  LEANOPS_CHECK_VALUE(value.sym_size(-2) == key.sym_size(-2), kOp, "value must be as long as key ", key.sym_sizes(),
                      ", but got ", value.sym_sizes());
  if (enable_gqa) {
    check_grouped_heads("key", key, query);
    check_grouped_heads("value", value, query);
  }
  at::SymDimVector shape;
  for (int64_t dim = -std::max({query.dim(), key.dim(), value.dim()}); dim <= kHeads; ++dim) {
    shape.push_back(enable_gqa && dim == kHeads ? query.sym_size(dim) : broadcast_size(operands, dim));
  }
  shape.append({query.sym_size(-2), key.sym_size(-2)});
  if (sequences.are_given()) {
    LEANOPS_CHECK_VALUE(query.dim() == 4 && key.dim() == 4 && value.dim() == 4 && shape[0] == 1, kOp,
                        "packed sequences must be [1, heads, tokens, E], but got query ", query.sym_sizes(), ", key ",
                        key.sym_sizes(), " and value ", value.sym_sizes());
    sequences.check(query, key);
    shape = at::SymDimVector{sequences.count(), shape[1], sequences.max_q(), sequences.max_k()};
  }
  if (attn_mask) check_attn_mask(*attn_mask, query, shape);
  if (padding) check_padding(operands, shape);
  return shape;
}

at::SymDimVector with_operands_batch(const Operands& operands, c10::SymIntArrayRef weights_shape) {
  at::SymDimVector shape(weights_shape);
  if (operands.sequences.are_given()) shape[0] = 1;
  return shape;
}

Operands aligned(const Operands& operands, c10::SymIntArrayRef weights_shape) {
  at::SymDimVector shape = with_operands_batch(operands, weights_shape);
  if (shape.size() == 2) shape.insert(shape.begin(), 1);
  const auto rank = static_cast<int64_t>(shape.size());
  return {expanded(operands.query, shape, 2),  expanded(operands.key, shape, 3),  expanded(operands.value, shape, 3),
          with_rank(operands.attn_mask, rank), with_rank(operands.padding, rank), operands.sequences};
}

void check_aligned(const Operands& operands) {
  const auto& [query, key, value, attn_mask, padding, sequences] = operands;
  const auto rank = static_cast<int64_t>(checked_weights_shape(operands, /*enable_gqa=*/true).size());
  const auto batch_of = [](const at::Tensor& tensor) { return tensor.sym_sizes().slice(0, tensor.dim() - 3); };
  LEANOPS_CHECK_VALUE(batch_of(key) == batch_of(query) && batch_of(value) == batch_of(query), kOp, "query ",
                      query.sym_sizes(), ", key ", key.sym_sizes(), " and value ", value.sym_sizes(),
                      " must have the same sizes before their heads");
  for (const OptionalTensor* mask : {&attn_mask, &padding}) {
    LEANOPS_CHECK_VALUE(!*mask || (*mask)->dim() == rank, kOp, "a mask must have query's ", rank,
                        " dimensions, but its shape is ", (*mask)->sym_sizes());
  }
}

PaddedBatch::PaddedBatch(const Operands& packed)
    : queries(packed.sequences.queries, packed.query.sym_size(-2), packed.sequences.max_q()),
      keys(packed.sequences.keys, packed.key.sym_size(-2), packed.sequences.max_k()) {}

void PaddedBatch::pad(Operands& operands) const {
  operands.query = queries.padded(operands.query);
  operands.key = keys.padded(operands.key);
  operands.value = keys.padded(operands.value);
  operands.sequences = {};
}

OptionalTensor with_rank(OptionalTensor tensor, int64_t rank) {
  while (tensor && tensor->dim() < rank) tensor = tensor->unsqueeze(0);
  return tensor;
}

}  // namespace leanops::ops::attention
