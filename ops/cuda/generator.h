#pragma once

// torch's CUDA generator, in eager calls and in graphs. Only a build with CUDA defines these.

#include <ATen/core/Generator.h>

#include <optional>

#include "ops/math/philox.h"

namespace leanops::cuda {

/// Whether the device's current stream is recording a graph.
bool is_capturing(at::Device device);

/// The key that `new_key` would draw on the device, worked out with no launch. Not for use during capture.
math::Key draw_on_host(at::Device device, const std::optional<at::Generator>& generator);

/// Call it before a draw on the device, so that a graph's first replay draws from the generator's true offset.
void settle_capture(at::Device device);

}  // namespace leanops::cuda
