#pragma once

// A tensor seen as rows along its last dimension.

#include <ATen/core/Tensor.h>

namespace leanops {

/// The product of all sizes but the last, which may be symbolic.
template <class Size>
Size row_count(c10::ArrayRef<Size> sizes) {
  Size rows = 1;
  for (size_t d = 0; d + 1 < sizes.size(); ++d) rows *= sizes[d];
  return rows;
}

inline at::DimVector with_width(at::IntArrayRef sizes, int64_t width) {
  at::DimVector shape(sizes);
  shape.back() = width;
  return shape;
}

/// Returns a size for kernels of a fixed rank. `dim` counts from the end, and a missing one has length 1.
inline int64_t size_at(const at::Tensor& tensor, int64_t dim) {
  return -dim > tensor.dim() ? 1 : tensor.size(dim);
}

/// 0 where the tensor broadcasts.
inline int64_t stride_at(const at::Tensor& tensor, int64_t dim) {
  return size_at(tensor, dim) == 1 ? 0 : tensor.stride(dim);
}

/// Merges leading dimensions until at most `rank` are left. The tensor is copied only if it must be.
inline at::Tensor with_rank_up_to(const at::Tensor& tensor, int64_t rank) {
  return tensor.dim() > rank ? tensor.flatten(0, -rank) : tensor;
}

/// Merges leading dimensions until at most `rank` are left, and makes the last one contiguous.
inline at::Tensor as_rows(const at::Tensor& tensor, int64_t rank) {
  return with_rank_up_to(tensor.stride(-1) == 1 ? tensor : tensor.contiguous(), rank);
}

}  // namespace leanops
