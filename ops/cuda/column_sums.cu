#include <algorithm>
#include <numeric>

#include "ops/cuda/epilogue.cuh"
#include "ops/cuda/partial_sums.cuh"

namespace leanops::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kStrip = kWarp * kPack;
constexpr int kLeastRows = 4;  // for a thread, to be worth its share of the partial sums

template <bool kOnlySums>
constexpr int kBlocksPerMultiprocessor = kOnlySums ? 4 : 3;

/// Sees the flat positions as rows of `width`, a multiple of both the pack and the bias's period. A block takes a strip
/// of columns and every so many rows, so each thread keeps one pack of the bias and one of sums.
template <class A, Form kForm, bool kOnlySums>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<kOnlySums>)
    column_sums_kernel(const __grid_constant__ EpilogueArgs args, int64_t width, typename A::Compute* partial) {
  using T = typename A::Compute;
  using Epilogue = EpiloguePack<A, kForm>;
  constexpr int kPacks = kPacksInFlight<A, kForm>;
  const int64_t left = int64_t{blockIdx.x} * kStrip, column = left + threadIdx.x * kPack;
  const int64_t start = (blockIdx.y * kWarps + threadIdx.y) * width + column, stride = gridDim.y * kWarps * width;

  Pack<T> sums(0);
  if (column < width && start < args.numel) {
    // Without an activation, the gradient does not depend on the bias.
    const Pack<T> bias =
        kForm == Form::kBackward ? Epilogue::bias_at(args, start, pack_length<A>(args.numel - start)) : Pack<T>(-0.0);
    for (int64_t next = start; next < args.numel; next += kPacks * stride) {
      const Batch<A, kForm> batch(args, next, stride, args.numel);
      if constexpr (kOnlySums) {
        batch.visit([&](int k, int64_t, int count) { sums = sums + batch[k].first(args).first(count); });
      } else {
        batch.evaluate(
            args, [&](int64_t, int) { return bias; }, BatchMask<kPacks>(args.mask, args.stages.dropout, next, stride),
            [&](const Pack<T>& values, int64_t flat, int count) {
              if (args.out.data) write<A>(args.out, flat, count, values);
              sums = sums + values.first(count);
            });
      }
    }
  }
  release_finish();

  __shared__ Pack<T> warps[kWarps][kWarp];
  warps[threadIdx.y][threadIdx.x] = sums;
  __syncthreads();
  static_assert(kWarps == kPack, "a thread for each of the strip's columns");
  const int mine = threadIdx.y * kWarp + threadIdx.x;
  if (left + mine < width) {
    partial[blockIdx.y * width + left + mine] =
        Pack<T>::from([&](int w) { return warps[w][mine / kPack][mine % kPack]; }).sum();
  }
}

/// For a bias whose every element covers long runs of `step` positions, such as a channel of NCHW images.
template <class A>
__global__ void __launch_bounds__(kThreads)
    run_sums_kernel(const __grid_constant__ Operand grad, int64_t channels, int64_t step, int64_t packs,
                    Divisor packs_per_run, typename A::Compute* partial) {
  using T = typename A::Compute;
  constexpr int kPacks = A::kNarrow ? 4 : 2;
  const int stride = gridDim.y * kThreads;
  Pack<T> sums(0);
  for (int64_t next = blockIdx.y * kThreads + threadIdx.x; next < packs; next += kPacks * stride) {
    typename A::Raw raw[kPacks]{};
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      int64_t run = next + k * stride;
      if (run >= packs) break;
      const int64_t skipped = take_digit(run, packs_per_run) * kPack;
      raw[k] = load_operand<A>(grad, (run * channels + blockIdx.x) * step + skipped, pack_length<A>(step - skipped));
    }
#pragma unroll
    for (int k = 0; k < kPacks; ++k) sums = sums + A::widen(grad.buffer, raw[k]);
  }

  __shared__ T warps[kWarps];
  const T sum = warp_sum(sums.sum());
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x == 0)
    partial[blockIdx.y * channels + blockIdx.x] = Pack<T>::from([&](int w) { return warps[w]; }).sum();
}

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

/// How many blocks share each of `columns` columns of blocks, so that a multiprocessor gets `each` in all.
int blocks_down(int each, int64_t columns, int64_t most, const Launch& launch) {
  return static_cast<int>(std::clamp<int64_t>(launch.device.multiProcessorCount * each / columns, 1, most));
}

void sum_runs(const EpilogueArgs& args, Buffer sums, int64_t channels, int64_t step, const Launch& launch) {
  const int64_t packs_per_run = divide_up(step, kPack), packs = args.numel / (channels * step) * packs_per_run;
  // Channel counts seldom divide the GPU evenly, so take many short blocks.
  const dim3 grid(channels, blocks_down(32, channels, divide_up(packs, 4 * kThreads), launch));
  void* partial = launch.scratch(grid.y * channels * launch.compute_bytes());
  with_access(launch.access, [&](auto access) {
    using A = decltype(access);
    run_sums_kernel<A><<<grid, kThreads, 0, launch.stream>>>(args.first, channels, step, packs, Divisor(packs_per_run),
                                                             static_cast<typename A::Compute*>(partial));
  });
  launch_finish({partial, grid.y, channels, 1, 1, {sums}}, launch);
}

void sum_columns(const EpilogueArgs& args, Buffer sums, int64_t channels, int64_t step, const Launch& launch) {
  const bool only_sums = !args.out.data && !args.stages.dropout && args.stages.activation == Activation::kNone;
  // Rows are laid side by side until they are whole packs and, if they are narrow, whole strips.
  const int64_t period = channels * step, whole_strips = std::lcm<int64_t>(period, kStrip);
  const int64_t width = whole_strips <= 64 * kStrip ? whole_strips : std::lcm<int64_t>(period, kPack);
  const int64_t across = divide_up(width, kStrip);
  with_access(launch.access, [&](auto access) {
    using A = decltype(access);
    const auto kernel = only_sums                                     ? column_sums_kernel<A, Form::kPlain, true>
                        : args.stages.activation == Activation::kNone ? column_sums_kernel<A, Form::kPlain, false>
                                                                      : column_sums_kernel<A, Form::kBackward, false>;
    // A second wave evens out kernels that are bound by their arithmetic.
    const int waves = args.stages.activation == Activation::kNone ? 1 : 2;
    const int each = only_sums ? kBlocksPerMultiprocessor<true> : waves * kBlocksPerMultiprocessor<false>;
    const dim3 grid(across, blocks_down(each, across, divide_up(args.numel, width * kWarps * kLeastRows), launch));
    void* partial = launch.scratch(grid.y * width * launch.compute_bytes());
    kernel<<<grid, dim3(kWarp, kWarps), 0, launch.stream>>>(args, width, static_cast<typename A::Compute*>(partial));
    launch_finish({partial, grid.y * (width / period), channels, step, 1, {sums}}, launch);
  });
}

}  // namespace

void launch_finish(const PartialSums& partial, const Launch& launch) {
  const auto kernel = launch.access == Access::kScatteredDouble ? finish_kernel<double> : finish_kernel<float>;
  const dim3 grid(divide_up(partial.channels, kFinishChannels), partial.outputs), block(kFinishChannels, kFinishRows);
  // Code for Hopper and later waits for the partial sums itself, so its launch can overlap the kernel that makes them.
  cudaFuncAttributes built{};
  if (cudaFuncGetAttributes(&built, kernel) != cudaSuccess) return;
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization, {}, {}};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid, block, 0, launch.stream, &overlap, built.ptxVersion >= 90 ? 1U : 0U};
  cudaLaunchKernelEx(&config, kernel, partial);
}

void launch_column_sums(const EpilogueArgs& args, Buffer sums, int64_t channels, int64_t step, const Launch& launch) {
  (sums_by_runs(step) ? sum_runs : sum_columns)(args, sums, channels, step, launch);
}

}  // namespace leanops::cuda
