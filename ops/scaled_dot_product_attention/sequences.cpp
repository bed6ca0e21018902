#include "ops/scaled_dot_product_attention/sequences.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros_like.h>

#include "ops/common/checks.h"
#include "ops/common/private_op.h"

namespace leanops::ops::attention {
namespace {

struct SideNames {
  const char *operand, *offsets, *starts, *padded_length;
};

constexpr SideNames kQueryNames{"query", "cu_seqlens_q", "query_starts", "max_q"};
constexpr SideNames kKeyNames{"key", "cu_seqlens_k", "key_starts", "max_k"};

void check_int32_vector(const char* name, const at::Tensor& vector, const at::Tensor& query) {
  check_supported(kVarlenOp, name, vector);
  LEANOPS_CHECK_VALUE(vector.device() == query.device(), kVarlenOp, name, " is on ", vector.device(),
                      ", but query is on ", query.device());
  LEANOPS_CHECK_TYPE(vector.scalar_type() == at::kInt, kVarlenOp, name, " must be int32, but got ",
                     dtype_name(vector.scalar_type()));
  LEANOPS_CHECK_VALUE(vector.dim() == 1, kVarlenOp, name, " must have 1 dimension, but its shape is ",
                      vector.sym_sizes());
}

void check_packing(const SideNames& names, const Packing& packing, const c10::SymInt& padded_length,
                   const at::Tensor& query) {
  const at::Tensor& offsets = or_undefined(packing.offsets);
  check_int32_vector(names.offsets, offsets, query);
  LEANOPS_CHECK_VALUE(offsets.sym_size(0) > 0, kVarlenOp, names.offsets,
                      " must have one entry more than there are sequences, but it is empty");
  LEANOPS_CHECK_VALUE(TORCH_GUARD_OR_TRUE(padded_length.sym_ge(0)) && padded_length.maybe_as_int() <= INT32_MAX,
                      kVarlenOp, names.padded_length, " must be from 0 to 2^31 - 1, but got ", padded_length);
  if (!packing.starts) return;
  check_int32_vector(names.starts, *packing.starts, query);
  LEANOPS_CHECK_VALUE(packing.starts->sym_size(0) + 1 == offsets.sym_size(0), kVarlenOp, names.starts,
                      " must have an entry for each of the ", offsets.sym_size(0) - 1, " sequences, but has ",
                      packing.starts->sym_size(0));
}

std::vector<Extent> extents_of(const SideNames& names, const Packing& packing, int64_t tokens, int64_t padded_length) {
  const at::Tensor& given = or_undefined(packing.offsets);
  check_storage(kVarlenOp, names.offsets, given);
  if (packing.starts) check_storage(kVarlenOp, names.starts, *packing.starts);
  const auto offsets = given.accessor<const int32_t, 1>();
  const int64_t count = offsets.size(0) - 1;
  LEANOPS_CHECK_VALUE(offsets[0] == 0 && offsets[count] == tokens, kVarlenOp, names.offsets, " must run from 0 to the ",
                      tokens, " tokens of ", names.operand, ", but runs from ", offsets[0], " to ", offsets[count]);
  std::vector<Extent> extents(count);
  for (int64_t b = 0; b < count; ++b) {
    const int64_t length = int64_t{offsets[b + 1]} - offsets[b];
    const int64_t start = packing.starts ? packing.starts->accessor<const int32_t, 1>()[b] : 0;
    LEANOPS_CHECK_VALUE(length >= 0, kVarlenOp, names.offsets, " must not decrease, but got ", offsets[b], " and then ",
                        offsets[b + 1]);
    LEANOPS_CHECK_VALUE(start >= 0, kVarlenOp, names.starts, " must not be negative, but got ", start);
    LEANOPS_CHECK_VALUE(start + length <= padded_length, kVarlenOp, names.padded_length, " must be at least ",
                        start + length, " to hold sequence ", b, " of ", names.offsets, ", but got ", padded_length);
    extents[b] = {start, start + length, offsets[b]};
  }
  return extents;
}

}  // namespace

void Sequences::check(const at::Tensor& query, const at::Tensor& key) const {
  LEANOPS_CHECK_VALUE(queries.offsets && keys.offsets && padded_lengths && padded_lengths->size() == 2, kVarlenOp,
                      "cu_seqlens_q, cu_seqlens_k, max_q and max_k need each other");
  check_packing(kQueryNames, queries, max_q(), query);
  check_packing(kKeyNames, keys, max_k(), query);
  LEANOPS_CHECK_VALUE(keys.offsets->sym_size(0) == count() + 1, kVarlenOp, "cu_seqlens_k must have the ", count() + 1,
                      " entries of cu_seqlens_q, but has ", keys.offsets->sym_size(0));
  const auto needs_a_wait = [](const at::Tensor& tensor) { return !tensor.is_cpu() || !is_kernel_readable(tensor); };
  if (!any_tensor(*this, needs_a_wait) && is_direct(query) && is_direct(key)) Extents(*this, query, key);
}

Extents::Extents(const Sequences& sequences, const at::Tensor& query, const at::Tensor& key)
    : queries(extents_of(kQueryNames, sequences.queries, query.size(-2), sequences.max_q().expect_int())),
      keys(extents_of(kKeyNames, sequences.keys, key.size(-2), sequences.max_k().expect_int())) {}

RowPlaces::RowPlaces(const Packing& packing, const c10::SymInt& tokens, c10::SymInt padded_length)
    : length_(std::move(padded_length)) {
  const at::Tensor offsets = or_undefined(packing.offsets).to(at::kLong);
  sequences_ = offsets.sym_size(0) - 1;
  const at::Tensor firsts = offsets.slice(0, 0, -1), ends = offsets.slice(0, 1), lengths = ends.sub(firsts);
  const at::Tensor starts = packing.starts ? packing.starts->to(at::kLong) : at::zeros_like(firsts);
  const at::Tensor all_fit = lengths.ge(0).logical_and(starts.ge(0)).logical_and(starts.add(lengths).le(length_)).all();
  const at::Tensor are_sound = all_fit.logical_and(offsets[0].eq(0)).logical_and(offsets[-1].eq(tokens));
  const at::Tensor ends_at_row = offsets.new_zeros_symint({tokens + 1}).index_add(0, ends, at::ones_like(ends));
  // Bad offsets lead to an index that is out of range, which every device refuses.
  const at::Tensor sequence_of_row = ends_at_row.slice(0, 0, -1).cumsum(0).where(are_sound, sequences_);
  const at::Tensor shifts = at::arange(sequences_, offsets.options()).mul(length_).add(starts).sub(firsts);
  places_ = at::arange(tokens, offsets.options()).add(shifts.index_select(0, sequence_of_row));
}

at::Tensor RowPlaces::padded(const at::Tensor& packed) const {
  const c10::SymInt heads = packed.sym_size(1), width = packed.sym_size(3);
  return packed.new_zeros_symint({sequences_ * length_, heads, width})
      .index_copy(0, places_, packed.select(0, 0).transpose(0, 1))
      .reshape_symint({sequences_, length_, heads, width})
      .transpose(1, 2);
}

at::Tensor RowPlaces::packed(const at::Tensor& padded) const {
  if (!padded.defined()) return {};
  return padded.transpose(1, 2)
      .reshape_symint({sequences_ * length_, padded.sym_size(1), padded.sym_size(3)})
      .index_select(0, places_)
      .transpose(0, 1)
      .unsqueeze(0);
}

at::Tensor RowPlaces::real_positions() const {
  return places_.new_zeros_symint({sequences_ * length_}, places_.options().dtype(at::kBool))
      .index_fill(0, places_, true)
      .view_symint({sequences_, 1, 1, length_});
}

}  // namespace leanops::ops::attention
