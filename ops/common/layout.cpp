#include "ops/common/layout.h"

#include <ATen/ops/empty_strided.h>
#include <c10/core/WrapDimMinimal.h>

#include <algorithm>

namespace leanops {
namespace {

/// The constructor that does this draws a false warning from GCC 12.
at::DimVector filled(size_t count, int64_t value) {
  at::DimVector values;
  values.append(count, value);
  return values;
}

}  // namespace

bool Walk::has_vectors_of(int64_t count) const {
  if (axes[0].stride != 1 || start % count != 0) return false;
  const auto is_aligned = [count](const Axis& axis) { return axis.stride % count == 0; };
  return axes.size() == 1 || (axes[0].size % count == 0 && std::all_of(axes.begin() + 1, axes.end(), is_aligned));
}

std::optional<Crossing> crossing_of(const Walk& mask) {
  if (mask.axes[0].stride <= 1) return std::nullopt;
  int64_t columns = 1;
  for (const Axis& axis : mask.axes) {
    if (axis.stride == 1) return Crossing{axis.size, columns};
    columns *= axis.size;
  }
  return std::nullopt;
}

MemoryOrder::MemoryOrder(at::IntArrayRef sizes) : sizes_(sizes) {
  for (auto dim = static_cast<int64_t>(sizes.size()) - 1; dim >= 0; --dim) {
    if (sizes[dim] != 1) dims_.push_back(dim);
  }
}

MemoryOrder::MemoryOrder(const at::Tensor& tensor) : MemoryOrder(tensor.sizes()) {
  const at::IntArrayRef strides = tensor.strides();
  if (tensor.is_contiguous() || std::any_of(dims_.begin(), dims_.end(), [&](int64_t d) { return strides[d] == 0; })) {
    return;
  }
  std::stable_sort(dims_.begin(), dims_.end(), [&](int64_t a, int64_t b) { return strides[a] < strides[b]; });
}

Walk MemoryOrder::walk(at::IntArrayRef strides, int64_t start) const {
  TORCH_INTERNAL_ASSERT(strides.size() == sizes_.size());
  Walk walk{start, {}};
  for (const int64_t dim : dims_) {
    if (!walk.axes.empty() && strides[dim] == walk.axes.back().size * walk.axes.back().stride) {
      walk.axes.back().size *= sizes_[dim];
    } else {
      walk.axes.push_back({sizes_[dim], strides[dim]});
    }
  }
  if (walk.axes.empty()) walk.axes.push_back({1, 1});
  return walk;
}

Walk MemoryOrder::walk(const Mask& mask) const {
  if (mask.rows) {
    TORCH_CHECK_VALUE(std::is_sorted(dims_.rbegin(), dims_.rend()), "leanops: mask_rows needs row-major tensors");
    const int64_t width = sizes_.back(), start = mask.index_map.empty() ? 0 : mask.index_map.back().expect_int();
    return {
        start, {{width, 1}, {mask.rows->numel(), width}}, static_cast<const uint32_t*>(mask.rows->const_data_ptr())};
  }
  if (!mask.index_map.empty()) {
    const at::IntArrayRef index_map = C10_AS_INTARRAYREF_SLOW(mask.index_map);
    return walk(index_map.slice(0, index_map.size() - 1), index_map.back());
  }
  at::DimVector row_major = filled(sizes_.size(), 1);
  for (size_t dim = sizes_.size(); dim > 1; --dim) row_major[dim - 2] = row_major[dim - 1] * sizes_[dim - 1];
  return walk(row_major, 0);
}

Walk MemoryOrder::walk_along(const at::Tensor& vector, int64_t dim) const {
  at::DimVector strides = filled(sizes_.size(), 0);
  strides[c10::maybe_wrap_dim(dim, static_cast<int64_t>(sizes_.size()))] = vector.stride(0);
  return walk(strides, 0);
}

at::Tensor MemoryOrder::empty(const at::TensorOptions& options) const {
  at::DimVector strides = filled(sizes_.size(), 1);
  for (const int64_t dim : dims_) strides[dim] = step_of(dim);
  return at::empty_strided(sizes_, strides, options);
}

int64_t MemoryOrder::step_of(int64_t dim) const {
  int64_t step = 1;
  for (const int64_t inner : dims_) {
    if (inner == dim) return step;
    step *= sizes_[inner];
  }
  return 1;
}

}  // namespace leanops
