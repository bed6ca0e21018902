#pragma once

// The saved form of a CudnnDropoutState. docs/cudnn.md gives its layout.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace leanops {

struct SavedState {
  int64_t seed = 0;
  uint64_t calls = 0;
  std::vector<uint8_t> generators;  // cuDNN's own bytes; empty until the state meets a GPU
};

at::Tensor encode_state(const SavedState& state);

/// Refuses anything but a whole, undamaged state of a version that it knows.
SavedState decode_state(const at::Tensor& saved);

}  // namespace leanops
