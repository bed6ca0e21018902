#include "ops/cuda/access.cuh"
#include "ops/cuda/partial_sums.cuh"

namespace leanops::cuda {
namespace {

/// A block takes eight channels, which is one sector of float partial sums.
constexpr int kFinishChannels = 8, kFinishRows = 32;

template <class T>
__global__ void __launch_bounds__(kFinishChannels* kFinishRows)
    finish_kernel(const __grid_constant__ PartialSums partial) {
  const int64_t channel = int64_t{blockIdx.x} * kFinishChannels + threadIdx.x;
  const int64_t pitch = partial.outputs * partial.channels * partial.step;
  T sum = 0;
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
  if (channel < partial.channels) {
    const T* first = static_cast<const T*>(partial.data) + (blockIdx.y * partial.channels + channel) * partial.step;
    for (int64_t i = 0; i < partial.step; ++i) {
#pragma unroll 1
      for (int64_t row = threadIdx.y; row < partial.count; row += kPack * kFinishRows) {
        sum += Pack<T>::from([&](int k) {
                 return row + k * kFinishRows < partial.count ? first[(row + k * kFinishRows) * pitch + i] : T(0);
               }).sum();
      }
    }
  }

  // A warp then takes a channel.
  __shared__ T sums[kFinishChannels][kFinishRows + 1];
  sums[threadIdx.x][threadIdx.y] = sum;
  __syncthreads();
  const int thread = threadIdx.y * kFinishChannels + threadIdx.x;
  const int64_t my_channel = int64_t{blockIdx.x} * kFinishChannels + thread / kWarp;
  sum = warp_sum(sums[thread / kWarp][thread % kWarp]);
  if (thread % kWarp == 0 && my_channel < partial.channels) store_element(partial.sums[blockIdx.y], my_channel, sum);
}

}  // namespace

void launch_finish(const PartialSums& partial, const Launch& launch) {
  const auto kernel = launch.access == Access::kScatteredDouble ? finish_kernel<double> : finish_kernel<float>;
  const dim3 grid(divide_up(partial.channels, kFinishChannels), partial.outputs), block(kFinishChannels, kFinishRows);
  static OncePerDevice built_for;
  const int architecture = built_for.get(launch, [&] {
    cudaFuncAttributes built{};
    return cudaFuncGetAttributes(&built, kernel) == cudaSuccess ? built.ptxVersion : 0;
  });
  if (architecture == 0) return;
  // Code for Hopper and later waits for the partial sums itself, so its launch can overlap the kernel that makes them.
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization, {}, {}};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid, block, 0, launch.stream, &overlap, architecture >= 90 ? 1U : 0U};
  cudaLaunchKernelEx(&config, kernel, partial);
}

}  // namespace leanops::cuda
