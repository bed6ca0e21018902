// Forward reads x once and writes the result once. Backward reads the upstream gradient once and x once, and writes x's
// gradient once. Sums that cross blocks go through partial sums, which are added in a fixed order.

#include <algorithm>

#include "ops/cuda/overlap.cuh"
#include "ops/lora_linear/cuda/warp_tiles.cuh"

namespace leanops::cuda::lora {
namespace {

/// A warp has two warp tiles on the way at once, unless the ranks need the registers.
template <int kTiles>
constexpr int kTilesPerWarp = kTiles == 1 ? 2 : 1;
template <int kTiles>
constexpr int kForwardWarps = kTiles <= 2 ? 16 : 8;
constexpr int kSweepWarps = 8, kSweepThreads = kSweepWarps * kWarp;
template <int kTiles>
constexpr int kSweepsOnProcessor = kTiles <= 2 ? 2 : 1;

LEANOPS_INLINE float element_of(const Adapter& adapter, int rank, int column) {
  const auto& [data, dtype] = adapter.buffer;
  const int64_t offset = rank * adapter.rank_stride + column * adapter.column_stride;
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[offset];
  if (dtype == DType::kFloat64) return static_cast<float>(static_cast<const double*>(data)[offset]);
  if (dtype == DType::kFloat16) return __half2float(static_cast<const __half*>(data)[offset]);
  return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[offset]);
}

/// A block takes 16 ranks of 16 columns, which suits an adapter of either order.
__global__ void round_adapters_kernel(Sizes sizes, Adapter down, Adapter up, void* to) {
  wait_for_earlier_kernels();
  const int column = blockIdx.x * kRankTile + threadIdx.x, rank = blockIdx.y * kRankTile + threadIdx.y;
  const int64_t width = sizes.in + sizes.out;
  if (column >= width) return;
  float value = 0;
  if (rank < sizes.rank) {
    value = column < sizes.in ? element_of(down, rank, column) : element_of(up, rank, column - sizes.in);
  }
  store_element({to, sizes.dtype}, rank * width + column, value);
}

template <int kTiles>
LEANOPS_INLINE Wide rounded_down(const void* adapters, const Sizes& sizes) {
  return {adapters, kTiles * kRankTile, sizes.in, sizes.in + sizes.out};
}

template <int kTiles>
LEANOPS_INLINE Wide rounded_up(const void* adapters, const Sizes& sizes) {
  return {static_cast<const uint16_t*>(adapters) + sizes.in, kTiles * kRankTile, sizes.out, sizes.in + sizes.out};
}

/// A block keeps some rows, and its warps share out the columns: first those of x, and then those of y.
template <class T, int kTiles>
__global__ void __launch_bounds__(kForwardWarps<kTiles>* kWarp, 1)
    forward_kernel(const __grid_constant__ Forward args) {
  wait_for_earlier_kernels();
  constexpr int kWarpTiles = kTilesPerWarp<kTiles>, kWarps = kForwardWarps<kTiles>, kRows = kWarpTiles * kWarpTile;
  constexpr int kRowWords = kTiles * kRankTile / 2;
  __shared__ uint32_t low[kRows * kRowWords];
  const Sizes& sizes = args.sizes;
  const int64_t top = int64_t{blockIdx.x} * kRows;
  const int first_left = threadIdx.x / kWarp * kWarpTile;

  const Wide x(args.x, sizes.rows, sizes.in, sizes.in), down = rounded_down<kTiles>(args.adapters, sizes);
  RowSums<T, kTiles, kWarpTiles> sums;
#pragma unroll 1
  for (int left = first_left; left < sizes.in; left += kWarps * kWarpTile) {
    WarpTile warp_tiles[kWarpTiles];
#pragma unroll
    for (int k = 0; k < kWarpTiles; ++k) warp_tiles[k] = x.load(top + k * kWarpTile, left);
    const AdapterFragment<kTiles> fragment = down.load<2 * kTiles>(0, left);
    if (args.drops) {
      const WarpTileMask first(args.mask, true, sizes.in, top, left);
      const WarpTileMask second(args.mask, kWarpTiles > 1, sizes.in, top + kWarpTile, left);
#pragma unroll
      for (int k = 0; k < kWarpTiles; ++k) (k == 0 ? first : second).apply<T>(warp_tiles[k]);
    }
#pragma unroll
    for (int k = 0; k < kWarpTiles; ++k) sums.add(k, warp_tiles[k], fragment);
  }
  sums.share();

  const Wide up = rounded_up<kTiles>(args.adapters, sizes);
  AdapterFragment<kTiles> fragment = up.load<2 * kTiles>(0, first_left);
  __syncthreads();
  sums.template gather<kWarps>([&](int row, int rank, float2 totals) {
    const uint32_t pair = rounded_pair<T>(totals.x * args.mask.float_scale, totals.y * args.mask.float_scale);
    low[row * kRowWords + rank / 2] = pair;
    if (top + row < sizes.rows) static_cast<uint32_t*>(args.low)[(top + row) * kRowWords + rank / 2] = pair;
  });
  __syncthreads();

  Thin<kTiles> thin[kWarpTiles];
#pragma unroll
  for (int k = 0; k < kWarpTiles; ++k) thin[k] = load_thin<kTiles>(low, kRows, k * kWarpTile);
  const Wide addend(args.addend, sizes.rows, sizes.out, args.addend_pitch), y(args.y, sizes.rows, sizes.out, sizes.out);
#pragma unroll 1
  for (int left = first_left; left < sizes.out; left += kWarps * kWarpTile) {
    WarpTile warp_tiles[kWarpTiles];
#pragma unroll
    for (int k = 0; k < kWarpTiles; ++k) warp_tiles[k] = addend.load(top + k * kWarpTile, left);
    const auto columns = transposed(fragment);
    fragment = up.load<2 * kTiles>(0, left + kWarps * kWarpTile);
#pragma unroll
    for (int k = 0; k < kWarpTiles; ++k) {
      y.store(top + k * kWarpTile, left, expanded<T, kTiles>(thin[k], columns, args.scale, warp_tiles[k]));
    }
  }
}

/// In backward a warp keeps some columns, and sweeps down its block's rows.
struct Sweep {
  int64_t block_rows;
  const void* thin;        // may be null
  float* column_partials;  // [blocks down, padded rank, width], or null
  float* row_partials;     // [blocks across, rows, padded rank], or null

  template <int kTiles>
  static LEANOPS_INLINE int left() {
    return (blockIdx.x * kSweepWarps + threadIdx.x / kWarp) * kTilesPerWarp<kTiles> * kWarpTile;
  }
  LEANOPS_INLINE int64_t top() const { return blockIdx.y * block_rows; }
  LEANOPS_INLINE int64_t bottom(const Sizes& sizes) const { return min(top() + block_rows, sizes.rows); }

  template <class T, int kTiles, int kWarpTiles>
  LEANOPS_INLINE void store(const ColumnSums<T, kTiles> (&sums)[kWarpTiles], int width) const {
    if (!column_partials) return;
    float* mine = column_partials + int64_t{width} * blockIdx.y * kTiles * kRankTile;
#pragma unroll
    for (int k = 0; k < kWarpTiles; ++k) sums[k].store(mine, width, left<kTiles>() + k * kWarpTile);
  }
};

/// Partial sums of grad up, which is low's gradient, and of low^T grad, which is up's.
template <class T, int kTiles>
__global__ void __launch_bounds__(kSweepThreads, kSweepsOnProcessor<kTiles>)
    upstream_kernel(const __grid_constant__ Backward args, const Sweep sweep) {
  wait_for_earlier_kernels();
  constexpr int kWarpTiles = kTilesPerWarp<kTiles>;
  const Sizes& sizes = args.sizes;
  const int left = Sweep::left<kTiles>();
  const int64_t bottom = sweep.bottom(sizes);
  const Wide grad(args.grad, bottom, sizes.out, sizes.out), up = rounded_up<kTiles>(args.adapters, sizes);

  WarpTile warp_tiles[kWarpTiles];
  Thin<kTiles> low;
  const auto start_loads = [&](int64_t top) {
#pragma unroll
    for (int k = 0; k < kWarpTiles; ++k) warp_tiles[k] = grad.load(top, left + k * kWarpTile);
    low = load_thin<kTiles>(sweep.thin, sweep.thin ? bottom : 0, top);
  };
  start_loads(sweep.top());
  AdapterFragment<kTiles> fragments[kWarpTiles];
#pragma unroll
  for (int k = 0; k < kWarpTiles; ++k) fragments[k] = up.load<2 * kTiles>(0, left + k * kWarpTile);

  ColumnSums<T, kTiles> column_sums[kWarpTiles];
#pragma unroll 1
  for (int64_t top = sweep.top(); top < bottom; top += kWarpTile) {
    RowSums<T, kTiles, 1> row_sums;
    const auto ranks = transposed(low);
#pragma unroll
    for (int k = 0; k < kWarpTiles; ++k) {
      row_sums.add(0, warp_tiles[k], fragments[k]);
      column_sums[k].add(ranks, warp_tiles[k]);
    }
    start_loads(top + kWarpTile);
    if (!sweep.row_partials) continue;
    __syncthreads();
    row_sums.share();
    __syncthreads();
    float* mine = sweep.row_partials + (blockIdx.x * sizes.rows + top) * kTiles * kRankTile;
    row_sums.template gather<kSweepWarps>([&](int row, int rank, float2 totals) {
      if (top + row < bottom) *reinterpret_cast<float2*>(mine + row * kTiles * kRankTile + rank) = totals;
    });
  }
  sweep.store(column_sums, sizes.out);
}

/// With one mask: partial sums of grad_low^T dropout(x), which is down's gradient, and dropout(grad_low down).
template <class T, int kTiles>
__global__ void __launch_bounds__(kSweepThreads, kSweepsOnProcessor<kTiles>)
    input_kernel(const __grid_constant__ Backward args, const Sweep sweep) {
  wait_for_earlier_kernels();
  constexpr int kWarpTiles = kTilesPerWarp<kTiles>;
  const Sizes& sizes = args.sizes;
  const int left = Sweep::left<kTiles>();
  if (left >= sizes.in) return;
  const int64_t bottom = sweep.bottom(sizes);
  const Wide x(args.x, bottom, sizes.in, sizes.in), grad_x(args.grad_x, bottom, sizes.in, sizes.in);
  const Wide down = rounded_down<kTiles>(args.adapters, sizes);

  Fragments<kVecWords, 2 * kTiles> columns[kWarpTiles];
#pragma unroll
  for (int k = 0; k < kWarpTiles; ++k) columns[k] = transposed(down.load<2 * kTiles>(0, left + k * kWarpTile));

  ColumnSums<T, kTiles> column_sums[kWarpTiles];
#pragma unroll 1
  for (int64_t top = sweep.top(); top < bottom; top += kWarpTile) {
    WarpTile warp_tiles[kWarpTiles];
#pragma unroll
    for (int k = 0; k < kWarpTiles; ++k) warp_tiles[k] = x.load(top, left + k * kWarpTile);
    const Thin<kTiles> grad_low = load_thin<kTiles>(sweep.thin, bottom, top);
    const WarpTileMask first(args.mask, args.drops, sizes.in, top, left);
    const WarpTileMask second(args.mask, args.drops && kWarpTiles > 1, sizes.in, top, left + kWarpTile);
    const auto ranks = transposed(grad_low);
#pragma unroll
    for (int k = 0; k < kWarpTiles; ++k) {
      const WarpTileMask mask = k == 0 ? first : second;
      mask.apply<T>(warp_tiles[k]);
      column_sums[k].add(ranks, warp_tiles[k]);
      WarpTile share = expanded<T, kTiles>(grad_low, columns[k], args.mask.float_scale, {});
      mask.apply<T>(share);
      grad_x.store(top, left + k * kWarpTile, share);
    }
  }
  sweep.store(column_sums, sizes.in);
}

/// `to` gets factor times the sum of `count` matrices, which lie `pitch` apart.
struct Total {
  const float* partials;
  int count;
  int64_t pitch, length;  // the length is that of the rows that are wanted
  Divisor width;
  Buffer to;
  int64_t row_stride, column_stride;
  float factor;
};

constexpr int kTotalWarps = 8, kTotalElements = 4 * kWarp;

__global__ void __launch_bounds__(kTotalWarps* kWarp)
    totals_kernel(const __grid_constant__ Total first, const __grid_constant__ Total second, unsigned first_blocks) {
  wait_for_earlier_kernels();
  __shared__ float4 parts[kTotalWarps][kWarp];
  const Total& total = blockIdx.x < first_blocks ? first : second;
  const int64_t start = int64_t{blockIdx.x < first_blocks ? blockIdx.x : blockIdx.x - first_blocks} * kTotalElements;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  float4 sum{};
  if (start + 4 * lane < total.length) {
#pragma unroll 8
    for (int i = warp; i < total.count; i += kTotalWarps) {
      const float4 part = reinterpret_cast<const float4*>(total.partials + i * total.pitch + start)[lane];
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
  }
  parts[warp][lane] = sum;
  __syncthreads();
  int64_t row = start + threadIdx.x;
  if (threadIdx.x >= kTotalElements || row >= total.length) return;
  float value = 0;
#pragma unroll
  for (const auto& part : parts) value += reinterpret_cast<const float*>(part)[threadIdx.x];
  const int64_t column = take_digit(row, total.width);
  store_element(total.to, row * total.row_stride + column * total.column_stride, value * total.factor);
}

void launch_totals(const Total& first, const Total& second, const Launch& launch) {
  const unsigned blocks = divide_up(first.length, kTotalElements), more = divide_up(second.length, kTotalElements);
  if (blocks + more > 0)
    launch_overlapped(totals_kernel, blocks + more, kTotalWarps * kWarp, 0, launch, first, second, blocks);
}

template <class T, int kTiles>
struct Kernels {
  static constexpr int kRanks = kTiles * kRankTile, kWarpTiles = kTilesPerWarp<kTiles>;

  static void run(const Forward& args, const Launch& launch) {
    constexpr size_t kBytes = kForwardWarps<kTiles> * RowSums<T, kTiles, kWarpTiles>::kBytes;
    if (!allow_shared_memory<forward_kernel<T, kTiles>>(launch, kBytes)) return;
    const Sizes& sizes = args.sizes;
    const dim3 squares(divide_up(sizes.in + sizes.out, kRankTile), kTiles);
    launch_overlapped(round_adapters_kernel, squares, dim3(kRankTile, kRankTile), 0, launch, sizes, args.down, args.up,
                      args.adapters);
    const unsigned blocks = divide_up(sizes.rows, kWarpTiles * kWarpTile);
    launch_overlapped(forward_kernel<T, kTiles>, blocks, kForwardWarps<kTiles> * kWarp, kBytes, launch, args);
  }

  static void run(const Backward& args, const Launch& launch) {
    constexpr size_t kBytes = kSweepWarps * RowSums<T, kTiles, 1>::kBytes;
    if (!allow_shared_memory<upstream_kernel<T, kTiles>>(launch, kBytes)) return;
    const Sizes& sizes = args.sizes;
    const int64_t thin = sizes.rows * kRanks;

    Pass upstream(sizes, sizes.out, args.low, args.grad_up, args.scale, launch);
    Total of_low{};
    if (args.grad_x || args.grad_down.buffer.data) {
      const int count = upstream.grid.x;
      upstream.sweep.row_partials = static_cast<float*>(launch.scratch(count * thin * sizeof(float)));
      const Buffer grad_low{launch.scratch(thin * sizeof(T)), sizes.dtype};
      of_low = {upstream.sweep.row_partials, count, thin, thin, Divisor(kRanks), grad_low, kRanks, 1, args.scale};
    }
    launch_overlapped(upstream_kernel<T, kTiles>, upstream.grid, kSweepThreads, kBytes, launch, args, upstream.sweep);
    launch_totals(upstream.total, of_low, launch);
    if (!of_low.to.data) return;

    const Pass input(sizes, sizes.in, of_low.to.data, args.grad_down, args.mask.float_scale, launch);
    launch_overlapped(input_kernel<T, kTiles>, input.grid, kSweepThreads, 0, launch, args, input.sweep);
    launch_totals(input.total, {}, launch);
  }

  /// A sweep over a wide matrix, and the total that finishes an adapter's gradient.
  struct Pass {
    Pass(const Sizes& sizes, int width, const void* thin, const Adapter& gradient, float factor, const Launch& launch) {
      // One wave of blocks, since each further block has partial sums to write.
      const int64_t across = divide_up(width, kSweepWarps * kWarpTiles * kWarpTile);
      const int64_t down =
          std::max<int64_t>(launch.device.multiProcessorCount * kSweepsOnProcessor<kTiles> / across, 1);
      sweep = {std::max<int64_t>(divide_up(sizes.rows, down * kWarpTile), 2) * kWarpTile, thin, nullptr, nullptr};
      grid = dim3(across, divide_up(sizes.rows, sweep.block_rows));
      if (!gradient.buffer.data) return;
      const int64_t pitch = int64_t{width} * kRanks;
      sweep.column_partials = static_cast<float*>(launch.scratch(grid.y * pitch * sizeof(float)));
      total = {sweep.column_partials,       static_cast<int>(grid.y), pitch,
               int64_t{width} * sizes.rank, Divisor(width),           gradient.buffer,
               gradient.rank_stride,        gradient.column_stride,   factor};
    }

    dim3 grid;
    Sweep sweep;
    Total total{};
  };
};

template <class T, class Args>
void launch_for_rank(const Args& args, const Launch& launch) {
  const int tiles = args.sizes.padded_rank() / kRankTile;
  if (tiles == 1) return Kernels<T, 1>::run(args, launch);
  tiles == 2 ? Kernels<T, 2>::run(args, launch) : Kernels<T, kMostRank / kRankTile>::run(args, launch);
}

template <class Args>
void launch_for_dtype(const Args& args, const Launch& launch) {
  args.sizes.dtype == DType::kFloat16 ? launch_for_rank<__half>(args, launch)
                                      : launch_for_rank<__nv_bfloat16>(args, launch);
}

}  // namespace

bool has_kernels(const Launch& launch) {
  static OncePerDevice version;
  return version.get(launch, [] {
    cudaFuncAttributes built{};
    return cudaFuncGetAttributes(&built, round_adapters_kernel) == cudaSuccess ? built.ptxVersion : 0;
  }) >= 80;
}

void launch_forward(const Forward& args, const Launch& launch) {
  launch_for_dtype(args, launch);
}

void launch_backward(const Backward& args, const Launch& launch) {
  launch_for_dtype(args, launch);
}

}  // namespace leanops::cuda::lora
