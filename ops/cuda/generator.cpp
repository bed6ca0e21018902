#include "ops/cuda/generator.h"

#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>

#include <limits>

#include "ops/common/torch_internals.h"

namespace leanops::cuda {

bool is_capturing(at::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

// Follows at::randint on CUDA: element i is the first 64 bits of subsequence i, folded into int64 without its largest.
math::Key draw_on_host(at::Device device, const std::optional<at::Generator>& generator) {
  constexpr uint64_t kRandintOffsets = 4;
  const auto [seed, offset] = internals::take_philox_offsets(device, generator, kRandintOffsets);
  const math::Key state{seed, offset / 4};
  const auto word = [&](uint64_t i) {
    const auto [words] = math::philox(state, i);
    const uint64_t bits = static_cast<uint64_t>(words[0]) << 32 | words[1];
    return bits % std::numeric_limits<uint64_t>::max() + static_cast<uint64_t>(std::numeric_limits<int64_t>::min());
  };
  return {word(0), word(1)};
}

// Just before capture begins, torch queues a write of 0 to the graph's offset on the capturing stream. A replay on
// another stream writes the true offset, and nothing orders the two: on a busy GPU the 0 can land last. A capturing
// stream cannot be waited for, but cudaFree waits for all that the device was given before.
void settle_capture(at::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  cudaStreamCaptureStatus status{};
  unsigned long long capture = 0;
  C10_CUDA_CHECK(cudaStreamGetCaptureInfo(c10::cuda::getCurrentCUDAStream(), &status, &capture));
  thread_local std::optional<unsigned long long> settled;
  if (status != cudaStreamCaptureStatusActive || std::exchange(settled, capture) == capture) return;
  const c10::cuda::CUDAStreamCaptureModeGuard allow_during_capture(cudaStreamCaptureModeRelaxed);
  void* memory = nullptr;
  C10_CUDA_CHECK(cudaMalloc(&memory, 1));
  C10_CUDA_CHECK(cudaFree(memory));
}

}  // namespace leanops::cuda
