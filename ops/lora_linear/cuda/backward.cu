// Backward reads the upstream gradient once and x once, and writes x's gradient once. Sums that cross blocks go through
// partial sums, which are added in a fixed order.

#include <algorithm>

#include "ops/cuda/overlap.cuh"
#include "ops/lora_linear/cuda/warp_tiles.cuh"

namespace leanops::cuda::lora {
namespace {

constexpr int kSweepWarps = 8, kSweepThreads = kSweepWarps * kWarp;
template <int kTiles>
constexpr int kSweepsOnProcessor = kTiles <= 2 ? 2 : 1;

/// A warp keeps some columns, and sweeps down its block's rows.
struct Sweep {
  int across;  // blocks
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
  /// The grid is as large as any of the adapters needs.
  LEANOPS_INLINE bool is_idle(const Sizes& sizes) const { return blockIdx.x >= across || top() >= sizes.rows; }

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
    upstream_kernel(const __grid_constant__ Together<Backward> all, const __grid_constant__ Together<Sweep> sweeps) {
  wait_for_earlier_kernels();
  constexpr int kWarpTiles = kTilesPerWarp<kTiles>;
  const Backward& args = all.each[blockIdx.z];
  const Sweep& sweep = sweeps.each[blockIdx.z];
  const Sizes& sizes = args.sizes;
  if (sweep.is_idle(sizes)) return;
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
    input_kernel(const __grid_constant__ Together<Backward> all, const __grid_constant__ Together<Sweep> sweeps) {
  wait_for_earlier_kernels();
  constexpr int kWarpTiles = kTilesPerWarp<kTiles>;
  const Backward& args = all.each[blockIdx.z];
  const Sweep& sweep = sweeps.each[blockIdx.z];
  const Sizes& sizes = args.sizes;
  if (sweep.is_idle(sizes)) return;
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

struct Totals {
  Total each[2 * Together<Backward>::kMost];
  int count;
};

constexpr int kTotalWarps = 8, kTotalElements = 4 * kWarp;

__global__ void __launch_bounds__(kTotalWarps* kWarp) totals_kernel(const __grid_constant__ Totals totals) {
  wait_for_earlier_kernels();
  __shared__ float4 parts[kTotalWarps][kWarp];
  const Total& total = totals.each[blockIdx.y];
  const int64_t start = int64_t{blockIdx.x} * kTotalElements;
  if (start >= total.length) return;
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

void launch_totals(const Totals& totals, const Launch& launch) {
  int64_t length = 0;
  for (int i = 0; i < totals.count; ++i) length = std::max(length, totals.each[i].length);
  if (length == 0) return;
  const dim3 grid(divide_up(length, kTotalElements), totals.count);
  launch_overlapped(totals_kernel, grid, kTotalWarps * kWarp, 0, launch, totals);
}

template <class T, int kTiles>
struct Kernels {
  static constexpr int kRanks = kTiles * kRankTile, kWarpTiles = kTilesPerWarp<kTiles>;

  static void run(const Together<Backward>& all, const Launch& launch) {
    constexpr size_t kBytes = kSweepWarps * RowSums<T, kTiles, 1>::kBytes;
    if (!allow_shared_memory<upstream_kernel<T, kTiles>>(launch, kBytes)) return;
    Pass upstream(all.count), input(all.count);
    for (int i = 0; i < all.count; ++i) {
      const Backward& args = all.each[i];
      const Sizes& sizes = args.sizes;
      Sweep& sweep = upstream.add(i, sizes, sizes.out, args.low, args.grad_up, args.scale, launch);
      if (!args.grad_x && !args.grad_down.buffer.data) continue;
      const int64_t thin = sizes.rows * kRanks;
      sweep.row_partials = static_cast<float*>(launch.scratch(sweep.across * thin * sizeof(float)));
      const Buffer grad_low{launch.scratch(thin * sizeof(T)), sizes.dtype};
      upstream.add({sweep.row_partials, sweep.across, thin, thin, Divisor(kRanks), grad_low, kRanks, 1, args.scale});
      input.add(i, sizes, sizes.in, grad_low.data, args.grad_down, args.mask.float_scale, launch);
    }
    launch_overlapped(upstream_kernel<T, kTiles>, upstream.grid, kSweepThreads, kBytes, launch, all, upstream.sweeps);
    launch_totals(upstream.totals, launch);
    if (input.grid.x == 0) return;
    launch_overlapped(input_kernel<T, kTiles>, input.grid, kSweepThreads, 0, launch, all, input.sweeps);
    launch_totals(input.totals, launch);
  }

  /// A sweep over a wide matrix of each adapter, and the totals that finish their gradients.
  struct Pass {
    explicit Pass(int adapters) : grid(0, 0, adapters) {}

    void add(const Total& total) { totals.each[totals.count++] = total; }

    Sweep& add(int adapter, const Sizes& sizes, int width, const void* thin, const Adapter& gradient, float factor,
               const Launch& launch) {
      // One wave of blocks, since each further block has partial sums to write.
      const int across = divide_up(width, kSweepWarps * kWarpTiles * kWarpTile);
      const int64_t most_down = std::max(launch.device.multiProcessorCount * kSweepsOnProcessor<kTiles> / across, 1);
      Sweep& sweep = sweeps.each[adapter];
      sweep = {across, std::max<int64_t>(divide_up(sizes.rows, most_down * kWarpTile), 2) * kWarpTile, thin, nullptr,
               nullptr};
      const int down = divide_up(sizes.rows, sweep.block_rows);
      grid.x = std::max<unsigned>(grid.x, across);
      grid.y = std::max<unsigned>(grid.y, down);
      if (!gradient.buffer.data) return sweep;
      const int64_t pitch = int64_t{width} * kRanks;
      sweep.column_partials = static_cast<float*>(launch.scratch(down * pitch * sizeof(float)));
      add({sweep.column_partials, down, pitch, int64_t{width} * sizes.rank, Divisor(width), gradient.buffer,
           gradient.rank_stride, gradient.column_stride, factor});
      return sweep;
    }

    dim3 grid;
    Together<Sweep> sweeps{};
    Totals totals{};
  };
};

}  // namespace

void launch_backward(const Together<Backward>& all, const Launch& launch) {
  launch_for_sizes<Kernels>(all, launch);
}

}  // namespace leanops::cuda::lora
