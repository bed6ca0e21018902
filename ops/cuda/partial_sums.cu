#include "ops/cuda/access.cuh"
#include "ops/cuda/overlap.cuh"
#include "ops/cuda/partial_sums.cuh"

namespace leanops::cuda {
namespace {

constexpr int kMostThreads = 512, kLoadsInFlight = 2 * kVecSize;

/// A block's columns are channels, and its rows share out their partial sums.
template <class T>
__global__ void __launch_bounds__(kMostThreads, 8 / sizeof(T))
    finish_kernel(const __grid_constant__ PartialSums partial) {
  const int64_t channel = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t pitch = partial.outputs * partial.channels * partial.step, stride = blockDim.y * pitch;
  const int rows = blockDim.y;
  T sum = 0;
  wait_for_earlier_kernels();
  if (channel < partial.channels) {
    const T* first = static_cast<const T*>(partial.data) + (blockIdx.y * partial.channels + channel) * partial.step;
    for (int64_t i = 0; i < partial.step; ++i) {
      const T* next = first + threadIdx.y * pitch + i;
#pragma unroll 1
      for (int left = static_cast<int>(partial.count) - static_cast<int>(threadIdx.y); left > 0;) {
        const auto take = [&](int /*lane*/) {
          const T value = left > 0 ? *next : T(0);
          left -= rows;
          next += stride;
          return value;
        };
        const Vec<T> front = Vec<T>::from(take), back = Vec<T>::from(take);
        sum += (front + back).sum();
      }
    }
  }

  __shared__ T sums[kMostThreads];
  sums[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || channel >= partial.channels) return;
  Vec<T> totals(0);
  for (int top = 0; top < rows; top += kVecSize) {
    totals = totals +
             Vec<T>::from([&](int k) { return top + k < rows ? sums[(top + k) * blockDim.x + threadIdx.x] : T(0); });
  }
  store_element(partial.sums[blockIdx.y], channel, totals.sum());
}

}  // namespace

void launch_finish(const PartialSums& partial, const Launch& launch) {
  // Few channels are spread over the GPU, a sector of floats to a block. Many are best taken by few, busy threads.
  const bool is_wide = partial.channels * partial.outputs >= 8192;
  const int columns = is_wide ? kWarp : kVecSize;
  const dim3 block(columns, std::clamp<int64_t>(divide_up(partial.count, kLoadsInFlight), is_wide ? 1 : kWarp,
                                                kMostThreads / columns));
  const auto kernel = launch.access == Access::kScatteredDouble ? finish_kernel<double> : finish_kernel<float>;
  launch_overlapped(kernel, dim3(divide_up(partial.channels, columns), partial.outputs), block, 0, launch, partial);
}

}  // namespace leanops::cuda
