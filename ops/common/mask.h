#pragma once

// Converts the mask arguments of a public op to those that the private ops take: key, p and index_map.

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "ops/common/optional.h"
#include "ops/math/mask.h"

namespace leanops {

struct Mask {
  // As an aggregate inside another, it draws false warnings from GCC 12.
  Mask() = default;
  Mask(OptionalTensor key, double p, std::vector<c10::SymInt> index_map, OptionalTensor rows = {})
      : key(std::move(key)), p(p), index_map(std::move(index_map)), rows(std::move(rows)) {}

  /// Without a key nothing is dropped. A key on the CPU reaches a CUDA kernel by value.
  OptionalTensor key;
  double p = 0;
  /// An element's mask index is its coordinates times the leading entries, plus the last: that expresses windows and
  /// shared dimensions alike. Empty stands for the row-major position.
  std::vector<c10::SymInt> index_map;
  /// For a tensor of packed rows: which row of the padded batch each one is. Of `index_map`, only the offset then
  /// counts.
  OptionalTensor rows;

  bool drops() const { return key.has_value(); }

  /// As a private op gets it, for a tensor of this size on this device.
  void check(const char* op, c10::SymIntArrayRef size, at::Device device) const;
  void check(const char* op, const at::Tensor& x) const { check(op, x.sym_sizes(), x.device()); }
};

struct Window {
  at::IntArrayRef shared_dims;
  at::OptionalSymIntArrayRef global_size, global_offset;
};

/// Checks the window against a tensor of this size.
std::vector<c10::SymInt> index_map_of(const char* op, c10::SymIntArrayRef size, const Window& window);

/// Returns `index_map`, or if it is empty the row-major map that it stands for.
std::vector<c10::SymInt> explicit_index_map(c10::SymIntArrayRef index_map, c10::SymIntArrayRef size);

/// Checks a private op's index map against a tensor of this size.
void check_index_map(const char* op, c10::SymIntArrayRef size, c10::SymIntArrayRef index_map);

/// Checks a mask's table of rows against a tensor of this size on this device.
void check_mask_rows(const char* op, c10::SymIntArrayRef size, at::Device device, const OptionalTensor& rows);

/// Checks every mask argument, then draws a key if the call needs one. Call it after all other checks, so that a
/// refused call leaves the generator as it was.
Mask mask_for(const char* op, const at::Tensor& x, c10::SymIntArrayRef size, double p, bool training,
              const OptionalTensor& key, const std::optional<at::Generator>& generator, const Window& window);

/// Builds a mask of x's own size.
inline Mask mask_for(const char* op, const at::Tensor& x, double p, bool training, const OptionalTensor& key,
                     const std::optional<at::Generator>& generator, const Window& window) {
  return mask_for(op, x, x.sym_sizes(), p, training, key, generator, window);
}

}  // namespace leanops
