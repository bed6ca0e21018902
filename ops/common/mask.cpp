#include "ops/common/mask.h"

#include <ATen/ops/zeros.h>
#include <c10/util/safe_numerics.h>

#include "ops/common/checks.h"
#include "ops/common/keys.h"
#include "ops/common/torch_internals.h"

namespace leanops {
namespace {

void check_window(const char* op, c10::SymIntArrayRef size, c10::SymIntArrayRef global_size,
                  c10::SymIntArrayRef global_offset) {
  for (const auto& [name, list] : {std::pair{"global_size", global_size}, {"global_offset", global_offset}}) {
    LEANOPS_CHECK_VALUE(list.size() == size.size(), op, name, " needs one entry for each dimension of ", size,
                        ", but got ", list);
  }
  for (size_t d = 0; d < size.size(); ++d) {
    LEANOPS_CHECK_VALUE(
        global_offset[d] >= 0 && global_size[d] >= size[d] && global_offset[d] <= global_size[d] - size[d], op,
        "a window of size ", size, " at global_offset ", global_offset, " lies outside global_size ", global_size,
        " along dim ", d);
  }
}

void check_indexable(const char* op, const char* name, c10::SymIntArrayRef size) {
  int64_t count = 1;
  for (const c10::SymInt& length : size) {
    LEANOPS_CHECK_VALUE(!c10::mul_overflows(count, std::max<int64_t>(length.maybe_as_int().value_or(1), 1), &count), op,
                        name, " must have fewer than 2^63 elements, but got ", size);
  }
}

bool is_empty(c10::SymIntArrayRef size) {
  return std::any_of(size.begin(), size.end(),
                     [](const c10::SymInt& length) { return TORCH_GUARD_OR_FALSE(length.sym_eq(0)); });
}

}  // namespace

std::vector<c10::SymInt> index_map_of(const char* op, c10::SymIntArrayRef size, const Window& window) {
  const auto& [shared_dims, global_size, global_offset] = window;
  LEANOPS_CHECK_VALUE(global_size || !global_offset, op, "global_offset ", *global_offset, " needs a global_size");
  LEANOPS_CHECK_VALUE(global_offset || !global_size, op, "global_size ", *global_size, " needs a global_offset");
  if (!global_size && shared_dims.empty() && !internals::is_fx_tracing()) return {};

  if (global_size) check_window(op, size, *global_size, *global_offset);
  const c10::SymIntArrayRef whole = global_size ? *global_size : size;
  check_indexable(op, global_size ? "global_size" : "size", whole);

  const auto rank = static_cast<int64_t>(size.size());
  std::vector<bool> shared(rank);
  for (const int64_t given : shared_dims) {
    const int64_t dim = checked_dim(op, "shared_dims entry", given, rank);
    LEANOPS_CHECK_VALUE(!shared[dim], op, "shared_dims names dim ", dim, " twice: ", shared_dims);
    shared[dim] = true;
  }

  std::vector<c10::SymInt> index_map(rank + 1, 0);
  c10::SymInt stride = 1;
  for (int64_t d = rank - 1; d >= 0; --d) {
    if (shared[d]) continue;
    index_map[d] = stride;
    if (global_offset) index_map[rank] += (*global_offset)[d] * stride;
    stride *= whole[d];
  }
  return index_map;
}

std::vector<c10::SymInt> explicit_index_map(c10::SymIntArrayRef index_map, c10::SymIntArrayRef size) {
  if (!index_map.empty()) return index_map.vec();
  std::vector<c10::SymInt> row_major(size.size() + 1, 1);
  row_major.back() = 0;
  for (size_t dim = size.size(); dim > 1; --dim) row_major[dim - 2] = row_major[dim - 1] * size[dim - 1];
  return row_major;
}

void check_index_map(const char* op, c10::SymIntArrayRef size, c10::SymIntArrayRef index_map) {
  if (index_map.empty()) return;
  LEANOPS_CHECK_VALUE(index_map.size() == size.size() + 1, op, "index_map needs a stride for each dimension of ", size,
                      " and an offset, but got ", index_map);
  // A symbolic entry is checked when the graph runs.
  const auto known = [](const c10::SymInt& number) { return number.maybe_as_int().value_or(0); };
  int64_t last = known(index_map.back());
  bool fits = last >= 0;
  for (size_t d = 0; d < size.size() && fits; ++d) {
    const int64_t stride = known(index_map[d]);
    int64_t span = 0;
    fits = stride >= 0 && !c10::mul_overflows(stride, std::max<int64_t>(known(size[d]), 1), &span) &&
           !__builtin_add_overflow(last, span - stride, &last);
  }
  LEANOPS_CHECK_VALUE(fits, op, "index_map must keep every index of ", size, " between 0 and 2^63, but got ",
                      index_map);
}

void check_mask_rows(const char* op, c10::SymIntArrayRef size, at::Device device, const OptionalTensor& rows) {
  if (!rows) return;
  const bool is_table = rows->scalar_type() == at::kInt && rows->layout() == at::kStrided && rows->is_contiguous();
  LEANOPS_CHECK_VALUE(is_table && rows->device() == device, op, "mask_rows must be contiguous int32 on ", device,
                      ", but got ", dtype_name(rows->scalar_type()), " on ", rows->device());
  c10::SymInt count = 1;
  for (size_t d = 0; d + 1 < size.size(); ++d) count *= size[d];
  LEANOPS_CHECK_VALUE(!size.empty() && rows->sym_numel() == count, op, "mask_rows needs an entry for each row of ",
                      size, ", but got ", rows->sym_sizes());
}

void Mask::check(const char* op, c10::SymIntArrayRef size, at::Device device) const {
  check_probability(op, p);
  LEANOPS_CHECK_VALUE(key || p == 0, op, "p is ", p, ", but there is no key");
  check_key_source(op, device, key, std::nullopt);
  check_index_map(op, size, index_map);
  check_mask_rows(op, size, device, rows);
}

Mask mask_for(const char* op, const at::Tensor& x, c10::SymIntArrayRef size, double p, bool training,
              const OptionalTensor& key, const std::optional<at::Generator>& generator, const Window& window) {
  check_probability(op, p);
  check_key_source(op, x.device(), key, generator);
  std::vector<c10::SymInt> index_map = index_map_of(op, size, window);
  const auto row_major = [&] { return index_map_of(op, size, {}); };
  // An empty shard of a larger tensor still draws, to stay in step with the other shards.
  if (!training || p == 0 || is_empty(window.global_size ? *window.global_size : size)) {
    return {std::nullopt, 0, row_major()};
  }
  // Every key drops everything, so like F.dropout this draws nothing.
  if (p == 1) return {at::zeros({2}, at::device(x.device()).dtype(at::kLong)), p, row_major()};
  return {key_for(op, x, key, generator), p, std::move(index_map)};
}

}  // namespace leanops
