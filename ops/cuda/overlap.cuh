#pragma once

// From Hopper on, a kernel can start up while the one before it on the stream ends. That saves a microsecond or two.

#include "ops/cuda/launch.h"

namespace leanops::cuda {

/// Returns once earlier kernels have ended and their writes can be seen.
LEANOPS_INLINE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

/// Every thread of `kernel` must call `wait_for_earlier_kernels` before it touches device memory or returns. It must
/// make no non-coherent load (`ld.global.nc`, from `__ldg` or `const __restrict__`), which may move above that wait.
template <class... Parameters, class... Arguments>
void launch_overlapped(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes, const Launch& launch,
                       const Arguments&... arguments) {
  // Code that was built for an older GPU does not wait, whatever it runs on. All kernels are built for the same ones.
  static OncePerDevice built_for;
  const int architecture = built_for.get(launch, [&] {
    cudaFuncAttributes built{};
    return cudaFuncGetAttributes(&built, kernel) == cudaSuccess ? built.ptxVersion : 0;
  });
  if (architecture == 0) return;
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization, {}, {}};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid, block, shared_bytes, launch.stream, &overlap, architecture >= 90 ? 1U : 0U};
  cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace leanops::cuda
