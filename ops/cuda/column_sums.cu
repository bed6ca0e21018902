#include <numeric>

#include "ops/cuda/epilogue.cuh"
#include "ops/cuda/overlap.cuh"
#include "ops/cuda/partial_sums.cuh"

namespace leanops::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kWarpColumns = kWarp * kVecSize;
constexpr int kLeastRows = 4;  // for a thread, to be worth its share of the partial sums

template <bool kOnlySums>
constexpr int kBlocksPerMultiprocessor = kOnlySums ? 4 : 3;

/// Sees the flat positions as rows of `width`, a multiple of both the vector and the bias's period. A block takes a
/// warp tile of columns and every so many rows, so each thread keeps one vector of the bias and one of sums.
template <class A, Form kForm, bool kOnlySums>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<kOnlySums>)
    column_sums_kernel(const __grid_constant__ EpilogueArgs args, int64_t width, typename A::Compute* partial) {
  using T = typename A::Compute;
  using Epilogue = EpilogueVec<A, kForm>;
  constexpr int kVecs = kVecsInFlight<A, kForm>;
  const int64_t left = int64_t{blockIdx.x} * kWarpColumns, column = left + threadIdx.x * kVecSize;
  const int64_t start = (blockIdx.y * kWarps + threadIdx.y) * width + column, stride = gridDim.y * kWarps * width;

  wait_for_earlier_kernels();
  Vec<T> sums(0);
  if (column < width && start < args.numel) {
    // Without an activation, the gradient does not depend on the bias.
    const Vec<T> bias =
        kForm == Form::kBackward ? Epilogue::bias_at(args, start, vec_length<A>(args.numel - start)) : Vec<T>(-0.0);
    for (int64_t next = start; next < args.numel; next += kVecs * stride) {
      const Batch<A, kForm> batch(args, next, stride, args.numel);
      if constexpr (kOnlySums) {
        batch.visit([&](int k, int64_t, int count) { sums = sums + batch[k].first(args).first(count); });
      } else {
        batch.evaluate(
            args, [&](int64_t, int) { return bias; }, BatchMask<kVecs>(args.mask, args.stages.dropout, next, stride),
            [&](const Vec<T>& values, int64_t flat, int count) {
              if (args.out.data) write<A>(args.out, flat, count, values);
              sums = sums + values.first(count);
            });
      }
    }
  }
  release_finish();

  static_assert(kWarps == kVecSize);
  const T sum = column_sum(sums);
  const int64_t mine = left + threadIdx.y * kWarp + threadIdx.x;
  if (mine < width) partial[blockIdx.y * width + mine] = sum;
}

}  // namespace

void launch_column_sums(const EpilogueArgs& args, Buffer sums, int64_t channels, int64_t step, const Launch& launch) {
  if (step == 1 && try_dense_epilogue(Direction::kBackward, args, sums, channels, launch)) return;
  const bool only_sums = !args.out.data && !args.stages.dropout && args.stages.activation == Activation::kNone;
  // Rows are laid side by side until they are whole vectors and, if they are narrow, whole warp tiles.
  const int64_t period = channels * step, whole_warp_tiles = std::lcm<int64_t>(period, kWarpColumns);
  const int64_t width = whole_warp_tiles <= 64 * kWarpColumns ? whole_warp_tiles : std::lcm<int64_t>(period, kVecSize);
  const int64_t across = divide_up(width, kWarpColumns);
  with_access(launch.access, [&](auto access) {
    using A = decltype(access);
    const auto kernel = only_sums                                     ? column_sums_kernel<A, Form::kLinear, true>
                        : args.stages.activation == Activation::kNone ? column_sums_kernel<A, Form::kLinear, false>
                                                                      : column_sums_kernel<A, Form::kBackward, false>;
    // A second wave evens out kernels that are bound by their arithmetic.
    const int waves = args.stages.activation == Activation::kNone ? 1 : 2;
    const int each = only_sums ? kBlocksPerMultiprocessor<true> : waves * kBlocksPerMultiprocessor<false>;
    const dim3 grid(across, blocks_down(each, across, divide_up(args.numel, width * kWarps * kLeastRows), launch));
    void* partial = launch.scratch(grid.y * width * launch.compute_bytes());
    launch_overlapped(kernel, grid, dim3(kWarp, kWarps), 0, launch, args, width,
                      static_cast<typename A::Compute*>(partial));
    launch_finish({partial, grid.y * (width / period), channels, step, 1, {sums}}, launch);
  });
}

}  // namespace leanops::cuda
