// Forward reads x once and writes the result once. With many rows, a block takes some rows through both products. With
// few, that would leave most of the GPU idle: the columns are shared out too, and each product has a kernel.

#include <algorithm>

#include "ops/cuda/overlap.cuh"
#include "ops/lora_linear/cuda/warp_tiles.cuh"

namespace leanops::cuda::lora {
namespace {

template <int kTiles>
constexpr int kWholeRowWarps = kTiles <= 2 ? 16 : 8;
constexpr int kStripWarps = 8, kStripThreads = kStripWarps * kWarp, kStripColumns = kStripWarps * kWarpTile;

/// Calls `body` with the adapter's data, as a pointer to its own type.
template <class Body>
LEANOPS_INLINE void with_elements(const Adapter& adapter, const Body& body) {
  const auto& [data, dtype] = adapter.buffer;
  if (dtype == DType::kFloat32) return body(static_cast<const float*>(data));
  if (dtype == DType::kFloat64) return body(static_cast<const double*>(data));
  if (dtype == DType::kFloat16) return body(static_cast<const __half*>(data));
  body(static_cast<const __nv_bfloat16*>(data));
}

/// The part of an adapter that meets a warp tile, rounded to T.
template <class T, int kTiles>
LEANOPS_INLINE AdapterFragment<kTiles> rounded_fragment(const Adapter& adapter, int rank, int width, int left) {
  AdapterFragment<kTiles> fragment{};
  const int column = left + lane_vec() * kVecSize;
  if (column >= width) return fragment;
  with_elements(adapter, [&](const auto* data) {
#pragma unroll
    for (int group = 0; group < 2 * kTiles; ++group) {
      // With no branch around them, all of the loads are on the way at once.
      const int row = group * kGroupRows + lane_row();
      const auto* first = data + min(row, rank - 1) * adapter.rank_stride + column * adapter.column_stride;
#pragma unroll
      for (int j = 0; j < kVecWords; ++j) {
        const uint32_t pair = rounded_pair<T>(static_cast<float>(first[2 * j * adapter.column_stride]),
                                              static_cast<float>(first[(2 * j + 1) * adapter.column_stride]));
        fragment.words[group][j] = row < rank ? pair : 0;
      }
    }
  });
  return fragment;
}

/// A block takes 16 ranks of 16 columns, which suits an adapter of either order.
__global__ void round_adapters_kernel(Sizes sizes, Adapter down, Adapter up, void* to) {
  wait_for_earlier_kernels();
  const int column = blockIdx.x * kRankTile + threadIdx.x, rank = blockIdx.y * kRankTile + threadIdx.y;
  const int64_t width = sizes.in + sizes.out;
  if (column >= width) return;
  float value = 0;
  if (rank < sizes.rank) {
    const Adapter adapter = column < sizes.in ? down : up;
    const int own = column < sizes.in ? column : column - sizes.in;
    const int64_t offset = rank * adapter.rank_stride + own * adapter.column_stride;
    with_elements(adapter, [&](const auto* data) { value = static_cast<float>(data[offset]); });
  }
  store_element({to, sizes.dtype}, rank * width + column, value);
}

/// A block's rows, which are one or two warp tiles high.
template <class T, int kTiles>
struct Rows {
  static constexpr int kWarpTiles = kTilesPerWarp<kTiles>, kCount = kWarpTiles * kWarpTile;
  static constexpr int kRowWords = kTiles * kRankTile / 2;  // of low
  using Sums = RowSums<T, kTiles, kWarpTiles>;
  using Tiles = WarpTile[kWarpTiles];

  const Forward& args;
  int64_t top;

  LEANOPS_INLINE Wide x() const { return {args.x, args.sizes.rows, args.sizes.in, args.sizes.in}; }
  LEANOPS_INLINE Wide addend() const { return {args.addend, args.sizes.rows, args.sizes.out, args.addend_pitch}; }

  LEANOPS_INLINE void load(const Wide& from, int left, Tiles& tiles) const {
#pragma unroll
    for (int k = 0; k < kWarpTiles; ++k) tiles[k] = from.load(top + k * kWarpTile, left);
  }

  /// Adds dropout(x) down^T, for one column of warp tiles.
  LEANOPS_INLINE void add(Tiles& tiles, const AdapterFragment<kTiles>& down, int left, Sums& sums) const {
    if (args.drops) {
      const WarpTileMask first(args.mask, true, args.sizes.in, top, left);
      const WarpTileMask second(args.mask, kWarpTiles > 1, args.sizes.in, top + kWarpTile, left);
#pragma unroll
      for (int k = 0; k < kWarpTiles; ++k) (k == 0 ? first : second).apply<T>(tiles[k]);
    }
#pragma unroll
    for (int k = 0; k < kWarpTiles; ++k) sums.add(k, tiles[k], down);
  }

  /// Rounds one word of these rows of low, and `stores` it for backward.
  LEANOPS_INLINE uint32_t word_of_low(int word, float2 totals, bool stores) const {
    const uint32_t pair = rounded_pair<T>(totals.x * args.mask.float_scale, totals.y * args.mask.float_scale);
    if (stores && top + word / kRowWords < args.sizes.rows) {
      static_cast<uint32_t*>(args.low)[top * kRowWords + word] = pair;
    }
    return pair;
  }

  /// Stores one column of y's warp tiles.
  LEANOPS_INLINE void expand(const Thin<kTiles> (&low)[kWarpTiles], const Fragments<kVecWords, 2 * kTiles>& up,
                             const Tiles& addends, int left) const {
    const Wide y(args.y, args.sizes.rows, args.sizes.out, args.sizes.out);
#pragma unroll
    for (int k = 0; k < kWarpTiles; ++k) {
      y.store(top + k * kWarpTile, left, expanded<T, kTiles>(low[k], up, args.scale, addends[k]));
    }
  }

  static LEANOPS_INLINE void load_low(const uint32_t* shared, Thin<kTiles> (&low)[kWarpTiles]) {
#pragma unroll
    for (int k = 0; k < kWarpTiles; ++k) low[k] = load_thin<kTiles>(shared, kCount, k * kWarpTile);
  }
};

/// The warps share out the columns: first those of x, and then those of y.
template <class T, int kTiles>
__global__ void __launch_bounds__(kWholeRowWarps<kTiles>* kWarp, 1)
    whole_rows_kernel(const __grid_constant__ Forward args) {
  wait_for_earlier_kernels();
  using Own = Rows<T, kTiles>;
  constexpr int kWarps = kWholeRowWarps<kTiles>;
  __shared__ uint32_t low[Own::kCount * Own::kRowWords];
  const Sizes& sizes = args.sizes;
  const Own rows{args, int64_t{blockIdx.x} * Own::kCount};
  const int first_left = threadIdx.x / kWarp * kWarpTile;

  const Wide x = rows.x(), down = rounded_down<kTiles>(args.adapters, sizes);
  typename Own::Sums sums;
#pragma unroll 1
  for (int left = first_left; left < sizes.in; left += kWarps * kWarpTile) {
    typename Own::Tiles tiles;
    rows.load(x, left, tiles);
    rows.add(tiles, down.load<2 * kTiles>(0, left), left, sums);
  }
  sums.share();

  const Wide up = rounded_up<kTiles>(args.adapters, sizes);
  AdapterFragment<kTiles> fragment = up.load<2 * kTiles>(0, first_left);
  __syncthreads();
  sums.template gather<kWarps>([&](int row, int rank, float2 totals) {
    const int word = row * Own::kRowWords + rank / 2;
    low[word] = rows.word_of_low(word, totals, /*stores=*/true);
  });
  if (!args.y) return;
  __syncthreads();

  Thin<kTiles> thin[Own::kWarpTiles];
  Own::load_low(low, thin);
  const Wide addend = rows.addend();
#pragma unroll 1
  for (int left = first_left; left < sizes.out; left += kWarps * kWarpTile) {
    typename Own::Tiles tiles;
    rows.load(addend, left, tiles);
    const auto columns = transposed(fragment);
    fragment = up.load<2 * kTiles>(0, left + kWarps * kWarpTile);
    rows.expand(thin, columns, tiles, left);
  }
}

/// Partial sums of low: [adapters, blocks down, strips of x, a block's words].
struct Partials {
  float2* sums;
  int strips;

  template <class Own>
  LEANOPS_INLINE float2* of_strip(int strip) const {
    return sums + ((int64_t{blockIdx.z} * gridDim.y + blockIdx.y) * strips + strip) * Own::kCount * Own::kRowWords;
  }
};

/// A block takes some rows of one strip of x's columns. The topmost also store the rounded adapter.
template <class T, int kTiles>
__global__ void __launch_bounds__(kStripThreads)
    shrink_kernel(const __grid_constant__ Together<Forward> all, const Partials partials) {
  wait_for_earlier_kernels();
  using Own = Rows<T, kTiles>;
  const Forward& args = all.each[blockIdx.z];
  const Own rows{args, int64_t{blockIdx.y} * Own::kCount};
  const int left = blockIdx.x * kStripColumns + threadIdx.x / kWarp * kWarpTile;

  typename Own::Tiles tiles;
  rows.load(rows.x(), left, tiles);
  const AdapterFragment<kTiles> down = rounded_fragment<T, kTiles>(args.down, args.sizes.rank, args.sizes.in, left);
  typename Own::Sums sums;
  rows.add(tiles, down, left, sums);
  if (blockIdx.y == 0) rounded_down<kTiles>(args.adapters, args.sizes).store(0, left, down);
  sums.share();
  __syncthreads();
  float2* mine = partials.of_strip<Own>(blockIdx.x);
  sums.template gather<kStripWarps>(
      [&](int row, int rank, float2 totals) { mine[row * Own::kRowWords + rank / 2] = totals; });
}

/// Likewise for y. Each block adds up the partial sums of its rows, in a fixed order.
template <class T, int kTiles>
__global__ void __launch_bounds__(kStripThreads)
    expand_kernel(const __grid_constant__ Together<Forward> all, const Partials partials) {
  wait_for_earlier_kernels();
  using Own = Rows<T, kTiles>;
  constexpr int kWords = Own::kCount * Own::kRowWords, kWordsPerThread = kWords / kStripThreads;
  __shared__ uint32_t low[kWords];
  const Forward& args = all.each[blockIdx.z];
  if (blockIdx.x * kStripColumns >= args.sizes.out) return;
  const Own rows{args, int64_t{blockIdx.y} * Own::kCount};
  const int left = blockIdx.x * kStripColumns + threadIdx.x / kWarp * kWarpTile;

  typename Own::Tiles tiles;
  rows.load(rows.addend(), left, tiles);
  const AdapterFragment<kTiles> up = rounded_fragment<T, kTiles>(args.up, args.sizes.rank, args.sizes.out, left);
  float2 totals[kWordsPerThread]{};
#pragma unroll 8
  for (int strip = 0; strip < partials.strips; ++strip) {
#pragma unroll
    for (int i = 0; i < kWordsPerThread; ++i) {
      const float2 part = partials.of_strip<Own>(strip)[i * kStripThreads + threadIdx.x];
      totals[i] = {totals[i].x + part.x, totals[i].y + part.y};
    }
  }
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    const int word = i * kStripThreads + threadIdx.x;
    low[word] = rows.word_of_low(word, totals[i], /*stores=*/blockIdx.x == 0);
  }
  if (blockIdx.y == 0) rounded_up<kTiles>(args.adapters, args.sizes).store(0, left, up);
  __syncthreads();

  Thin<kTiles> thin[Own::kWarpTiles];
  Own::load_low(low, thin);
  rows.expand(thin, transposed(up), tiles, left);
}

template <class T, int kTiles>
struct Kernels {
  using Own = Rows<T, kTiles>;

  static void run(const Together<Forward>& all, const Launch& launch) {
    const int64_t blocks = divide_up(all.each[0].sizes.rows, Own::kCount);
    if (2 * blocks <= launch.device.multiProcessorCount) return run_in_strips(all, blocks, launch);
    for (int i = 0; i < all.count; ++i) run_on_whole_rows(all.each[i], blocks, launch);
  }

  static void run_on_whole_rows(const Forward& args, unsigned blocks, const Launch& launch) {
    constexpr size_t kBytes = kWholeRowWarps<kTiles> * Own::Sums::kBytes;
    if (!allow_shared_memory<whole_rows_kernel<T, kTiles>>(launch, kBytes)) return;
    const Sizes& sizes = args.sizes;
    const dim3 squares(divide_up(sizes.in + sizes.out, kRankTile), kTiles);
    launch_overlapped(round_adapters_kernel, squares, dim3(kRankTile, kRankTile), 0, launch, sizes, args.down, args.up,
                      args.adapters);
    launch_overlapped(whole_rows_kernel<T, kTiles>, blocks, kWholeRowWarps<kTiles> * kWarp, kBytes, launch, args);
  }

  static void run_in_strips(const Together<Forward>& all, unsigned blocks, const Launch& launch) {
    constexpr size_t kBytes = kStripWarps * Own::Sums::kBytes, kPartialBytes = Own::Sums::kBytes;
    if (!allow_shared_memory<shrink_kernel<T, kTiles>>(launch, kBytes)) return;
    int out = 0;
    for (int i = 0; i < all.count; ++i) out = std::max(out, all.each[i].sizes.out);
    const int strips = divide_up(all.each[0].sizes.in, kStripColumns);
    const Partials partials{static_cast<float2*>(launch.scratch(kPartialBytes * strips * blocks * all.count)), strips};
    const dim3 over_x(strips, blocks, all.count), over_y(divide_up(out, kStripColumns), blocks, all.count);
    launch_overlapped(shrink_kernel<T, kTiles>, over_x, kStripThreads, kBytes, launch, all, partials);
    launch_overlapped(expand_kernel<T, kTiles>, over_y, kStripThreads, 0, launch, all, partials);
  }
};

}  // namespace

bool has_kernels(const Launch& launch) {
  static OncePerDevice version;
  return version.get(launch, [] {
    cudaFuncAttributes built{};
    return cudaFuncGetAttributes(&built, round_adapters_kernel) == cudaSuccess ? built.ptxVersion : 0;
  }) >= 80;
}

void launch_forward(const Together<Forward>& all, const Launch& launch) {
  launch_for_sizes<Kernels>(all, launch);
}

}  // namespace leanops::cuda::lora
