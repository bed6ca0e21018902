#pragma once

// Turns the mask arguments of a public op into the three that the private ops take: key, p and index_map.

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "ops/math/mask.h"
#include "ops/optional.h"

namespace leanops {

struct Mask {
  /// Without a key nothing is dropped. A key on the CPU reaches a CUDA kernel by value.
  OptionalTensor key;
  double p = 0;
  /// An element's mask index is its coordinates times the leading entries, plus the last: that expresses windows and
  /// shared dimensions alike. Empty stands for the row-major position.
  std::vector<c10::SymInt> index_map;

  bool drops() const { return key.has_value(); }
};

struct Window {
  at::IntArrayRef shared_dims;
  at::OptionalSymIntArrayRef global_size, global_offset;
};

/// Checks the window against a tensor of this size.
std::vector<c10::SymInt> index_map_of(const char* op, c10::SymIntArrayRef size, const Window& window);

/// Checks every mask argument, then draws a key if the call needs one. Call it after all other checks, so that a
/// refused call leaves the generator as it was.
Mask mask_for(const char* op, const at::Tensor& x, double p, bool training, const OptionalTensor& key,
              const std::optional<at::Generator>& generator, const Window& window);

}  // namespace leanops
