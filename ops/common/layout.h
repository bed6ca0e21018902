#pragma once

// Kernels run through their output in memory order. A Walk says where each other operand, and the mask index, is at
// each of those flat positions, so one kernel supports every stride, broadcast and window.

#include <ATen/core/Tensor.h>

#include "ops/common/mask.h"

namespace leanops {

struct Axis {
  int64_t size, stride;
};

struct Walk {
  int64_t start = 0;
  c10::SmallVector<Axis, 4> axes;  // innermost first, merged where they can be; never empty
  /// If given, there are two axes, and coordinate i of the outer one counts as `rows[i]`.
  const uint32_t* rows = nullptr;

  /// Returns the walk of an operand that is missing.
  static Walk standing_still() { return {0, {{1, 0}}}; }

  bool is_dense() const { return axes.size() == 1 && axes[0].stride == 1; }

  /// Whether every aligned group of `count` flat positions is an aligned, unbroken group here too.
  bool has_vectors_of(int64_t count) const;
};

/// Memory seen as [..., rows, columns], where the mask index runs down the rows: channels-last, or a transpose.
struct Crossing {
  int64_t rows, columns;
};

/// One Philox block then masks eight rows, so kernels go tile by tile.
std::optional<Crossing> crossing_of(const Walk& mask);

class MemoryOrder {
 public:
  /// Orders dimensions by the tensor's strides; a tensor that repeats elements counts as row-major.
  explicit MemoryOrder(const at::Tensor& tensor);
  /// Row-major.
  explicit MemoryOrder(at::IntArrayRef sizes);

  Walk walk(const at::Tensor& tensor) const { return walk(tensor.strides(), 0); }
  Walk walk(const Mask& mask) const;
  Walk walk_along(const at::Tensor& vector, int64_t dim) const;

  /// A dense tensor in this order.
  at::Tensor empty(const at::TensorOptions& options) const;

  /// The number of flat positions from one coordinate of `dim` to the next.
  int64_t step_of(int64_t dim) const;

 private:
  Walk walk(at::IntArrayRef strides, int64_t start) const;

  at::DimVector sizes_;
  at::DimVector dims_;  // innermost first, without those of size 1
};

/// The order of `out`. If only a bias gradient is wanted, and there is no `out`, one with that bias innermost.
inline MemoryOrder order_for(const at::Tensor& out, const at::Tensor& input) {
  return out.defined() ? MemoryOrder(out) : MemoryOrder(input.sizes());
}

}  // namespace leanops
