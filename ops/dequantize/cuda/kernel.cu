#include "ops/cuda/access.cuh"
#include "ops/cuda/overlap.cuh"
#include "ops/dequantize/cuda/launch.h"

namespace leanops::cuda {
namespace {

constexpr int kThreads = 256, kVecsPerThread = 4, kVecBytes = kVecSize / 2;

/// The codes of the vector that starts at this element, as its bytes lie in memory.
LEANOPS_INLINE uint32_t codes_at(const math::FourBitWeights& weights, int64_t start) {
  const uint8_t* bytes = weights.packed + start / 2;
  if (start + kVecSize <= weights.count && reinterpret_cast<uintptr_t>(bytes) % kVecBytes == 0) {
    return *reinterpret_cast<const uint32_t*>(bytes);
  }
  uint32_t codes = 0;
  for (int i = 0; i < kVecBytes && start + 2 * i < weights.count; ++i) codes |= uint32_t{bytes[i]} << 8 * i;
  return codes;
}

__global__ void __launch_bounds__(kThreads) dequantize_kernel(DequantizeArgs args) {
  wait_for_earlier_kernels();
  const auto& [weights, y] = args;
  const auto start_of = [](int k) {
    return ((int64_t{blockIdx.x} * kVecsPerThread + k) * kThreads + threadIdx.x) * kVecSize;
  };
  uint32_t codes[kVecsPerThread];
  float scales[kVecsPerThread];
#pragma unroll
  for (int k = 0; k < kVecsPerThread; ++k) {
    if (start_of(k) >= weights.count) break;
    codes[k] = codes_at(weights, start_of(k));
    scales[k] = weights.scale_at(start_of(k));
  }
  __shared__ float levels[math::kFourBitLevels];
  if (threadIdx.x < math::kFourBitLevels) levels[threadIdx.x] = weights.levels[threadIdx.x];
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kVecsPerThread; ++k) {
    const int64_t start = start_of(k);
    if (start >= weights.count) break;
    const auto values = Vec<float>::from([&](int j) { return levels[codes[k] >> 4 * (j ^ 1) & 15] * scales[k]; });
    if (start + kVecSize <= weights.count) {
      using Whole = Vectorized<Access::kMixed>;
      Whole::store(y, start, kVecSize, Whole::round(y, values));
      continue;
    }
#pragma unroll
    for (int j = 0; j < kVecSize; ++j) {
      if (start + j < weights.count) store_element(y, start + j, values[j]);
    }
  }
}

}  // namespace

void launch_dequantize(const DequantizeArgs& args, const Launch& launch) {
  const dim3 grid(divide_up(args.weights.count, kThreads * kVecsPerThread * kVecSize));
  launch_overlapped(dequantize_kernel, grid, kThreads, 0, launch, args);
}

}  // namespace leanops::cuda
