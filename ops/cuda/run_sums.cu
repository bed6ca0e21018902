#include "ops/cuda/epilogue_launch.h"
#include "ops/cuda/partial_sums.cuh"
#include "ops/cuda/walk.cuh"

namespace leanops::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;

/// For a bias whose every element covers long runs of `step` positions, such as a channel of NCHW images.
template <class A>
__global__ void __launch_bounds__(kThreads)
    run_sums_kernel(const __grid_constant__ Operand grad, int64_t channels, int64_t step, int64_t vecs,
                    Divisor vecs_per_run, typename A::Compute* partial) {
  using T = typename A::Compute;
  constexpr int kVecs = A::kIs16Bit ? 4 : 2;
  const int stride = gridDim.y * kThreads;
  Vec<T> sums(0);
  for (int64_t next = blockIdx.y * kThreads + threadIdx.x; next < vecs; next += kVecs * stride) {
    typename A::Raw raw[kVecs]{};
#pragma unroll
    for (int k = 0; k < kVecs; ++k) {
      int64_t run = next + k * stride;
      if (run >= vecs) break;
      const int64_t skipped = take_digit(run, vecs_per_run) * kVecSize;
      raw[k] = load_operand<A>(grad, (run * channels + blockIdx.x) * step + skipped, vec_length<A>(step - skipped));
    }
#pragma unroll
    for (int k = 0; k < kVecs; ++k) sums = sums + A::upcast(grad.buffer, raw[k]);
  }

  __shared__ T warps[kWarps];
  const T sum = warp_sum(sums.sum());
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x == 0)
    partial[blockIdx.y * channels + blockIdx.x] = Vec<T>::from([&](int w) { return warps[w]; }).sum();
}

}  // namespace

void launch_run_sums(const EpilogueArgs& args, Buffer sums, int64_t channels, int64_t step, const Launch& launch) {
  const int64_t vecs_per_run = divide_up(step, kVecSize), vecs = args.numel / (channels * step) * vecs_per_run;
  // Channel counts seldom divide the GPU evenly, so take many short blocks.
  const dim3 grid(channels, blocks_down(32, channels, divide_up(vecs, 4 * kThreads), launch));
  void* partial = launch.scratch(grid.y * channels * launch.compute_bytes());
  with_access(launch.access, [&](auto access) {
    using A = decltype(access);
    run_sums_kernel<A><<<grid, kThreads, 0, launch.stream>>>(args.first, channels, step, vecs, Divisor(vecs_per_run),
                                                             static_cast<typename A::Compute*>(partial));
  });
  launch_finish({partial, grid.y, channels, 1, 1, {sums}}, launch);
}

}  // namespace leanops::cuda
