#include <algorithm>

#include "ops/cuda/access.cuh"
#include "ops/linear_cross_entropy/cuda/launch.h"

namespace leanops::cuda {
namespace {

constexpr int kRescaleThreads = 256, kRescaleBlocksPerMultiprocessor = 32;

template <class A, class T = typename A::Compute>
__global__ void __launch_bounds__(kRescaleThreads)
    rescale_kernel(const __grid_constant__ Buffer from, const __grid_constant__ Buffer to, int64_t count,
                   const T* stored_factor) {
  const T factor = *stored_factor;
  if (factor == 1 && from.data == to.data) return;
  const int64_t step = int64_t{gridDim.x} * kRescaleThreads * kVecSize;
  for (int64_t i = (int64_t{blockIdx.x} * kRescaleThreads + threadIdx.x) * kVecSize; i < count; i += step) {
    const int length = vec_length<A>(count - i);
    const Vec<T> x = read<A>(from, i, length);
    write<A>(to, i, length, Vec<T>::from([&](int j) { return x[j] == 0 ? x[j] : x[j] * factor; }));
  }
}

}  // namespace

void launch_rescale(const Buffer& from, const Buffer& to, int64_t count, const void* factor, const Launch& launch) {
  const int64_t blocks = std::min<int64_t>(divide_up(count, int64_t{kRescaleThreads} * kVecSize),
                                           launch.device.multiProcessorCount * kRescaleBlocksPerMultiprocessor);
  with_access(launch.access, [&](auto access) {
    using A = decltype(access);
    rescale_kernel<A><<<blocks, kRescaleThreads, 0, launch.stream>>>(from, to, count,
                                                                     static_cast<const typename A::Compute*>(factor));
  });
}

}  // namespace leanops::cuda
