#include "ops/mask.h"

#include <ATen/ops/zeros.h>
#include <c10/util/safe_numerics.h>

#include "ops/checks.h"
#include "ops/new_key.h"
#include "ops/tracing.h"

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
  if (!global_size && shared_dims.empty() && !is_fx_tracing()) return {};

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

Mask mask_for(const char* op, const at::Tensor& x, double p, bool training, const OptionalTensor& key,
              const std::optional<at::Generator>& generator, const Window& window) {
  check_probability(op, p);
  check_key_source(op, x, key, generator);
  std::vector<c10::SymInt> index_map = index_map_of(op, x.sym_sizes(), window);
  const auto row_major = [&] { return index_map_of(op, x.sym_sizes(), {}); };
  // An empty shard of a larger tensor still draws, to stay in step with the other shards.
  if (!training || p == 0 || is_empty(window.global_size ? *window.global_size : x.sym_sizes())) {
    return {std::nullopt, 0, row_major()};
  }
  // Every key drops everything, so like F.dropout this draws nothing.
  if (p == 1) return {at::zeros({2}, at::device(x.device()).dtype(at::kLong)), p, row_major()};
  return {key_for(op, x, key, generator), p, std::move(index_map)};
}

}  // namespace leanops
