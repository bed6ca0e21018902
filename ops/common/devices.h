#pragma once

#include <c10/core/Device.h>

namespace leanops {

#ifdef LEANOPS_WITH_CUDA
constexpr bool kWithCuda = true;
#else
constexpr bool kWithCuda = false;
#endif

/// Whether this build has kernels for the device. On any other, ROCm among them, an op runs as its definition.
inline bool has_kernels(at::Device device) {
  return device.is_cpu() || (kWithCuda && device.is_cuda());
}

}  // namespace leanops
