#include "ops/scaled_dot_product_attention/cuda/block_mask.cuh"

namespace leanops::cuda::attention {
namespace {

constexpr int kWarps = 8, kRowsPerWarp = kTile / kWarps;

LEANOPS_INLINE uint64_t ballot(bool low, bool high) {
  return __ballot_sync(kAllLanes, low) | uint64_t{__ballot_sync(kAllLanes, high)} << kWarp;
}

/// The block fills one tile of the block mask. `is_seen(row, column)` counts from the tile's corner.
template <class IsSeen>
LEANOPS_INLINE void fill_tile(const BlockMask& block_mask, int place, const IsSeen& is_seen) {
  const int first = threadIdx.x / kWarp * kRowsPerWarp;
  TileBits& bits = block_mask.bits[place];
  uint8_t bytes[kRowsPerWarp][2];
#pragma unroll
  for (int r = 0; r < kRowsPerWarp; ++r) {
#pragma unroll
    for (int side = 0; side < 2; ++side) bytes[r][side] = is_seen(first + r, side * kWarp + lane());
  }
  __shared__ uint64_t by_query[kTile];
#pragma unroll
  for (int r = 0; r < kRowsPerWarp; ++r) {
    const uint64_t row = ballot(bytes[r][0], bytes[r][1]);
    if (lane() == 0) bits.by_query[first + r] = by_query[first + r] = row;
  }
  __syncthreads();
  const uint64_t upper = by_query[lane()], lower = by_query[lane() + kWarp];
#pragma unroll
  for (int key = first; key < first + kRowsPerWarp; ++key) {
    const uint64_t column = ballot(upper >> key & 1, lower >> key & 1);
    if (lane() == 0) bits.by_key[key] = column;
  }
  const bool any = __any_sync(kAllLanes, (upper | lower) != 0), all = __all_sync(kAllLanes, ~(upper & lower) == 0);
  if (threadIdx.x == 0)
    block_mask.tile_states[place] = all                       ? TileState::kFull
                                    : any || block_mask.fills ? TileState::kPartial
                                                              : TileState::kHidden;
}

/// Past its edge the mask repeats, which also broadcasts a mask of one row or column.
__global__ void __launch_bounds__(kWarps* kWarp)
    make_block_mask_kernel(const __grid_constant__ Problem problem, const __grid_constant__ BoolMask mask) {
  const uint32_t across = tiles_in(mask.columns), down = tiles_in(mask.rows), band = blockIdx.x / across;
  const Tile tile{static_cast<int>(band % down), static_cast<int>(blockIdx.x % across)};
  const HeadIndex index = HeadIndex::numbered(band / down, mask.leading);
  if (problem.is_packed() && mask.leading[1] == problem.leading[1]) {
    const Head head(problem, index, /*is_packed=*/true);
    if ((down > 1 && head.queries.misses(tile.query)) || (across > 1 && head.keys.misses(tile.key))) return;
  }
  const Strides& strides = mask.matrices.strides;
  const uint8_t* matrix = static_cast<const uint8_t*>(mask.matrices.data) + index.offset(strides);
  fill_tile(problem.block_mask, blockIdx.x, [&](int row, int column) {
    return matrix[min(tile.query * kTile + row, mask.rows - 1) * strides.row +
                  min(tile.key * kTile + column, mask.columns - 1) * strides.column];
  });
}

__global__ void __launch_bounds__(kWarps* kWarp) make_window_mask_kernel(const __grid_constant__ Problem problem) {
  const int diagonal = static_cast<int>(blockIdx.x) - (tiles_in(problem.queries) - 1);
  fill_tile(problem.block_mask, diagonal, [&](int row, int column) {
    const int ahead = diagonal * kTile + column - row;
    return ahead >= -problem.window.left && ahead <= problem.window.right;
  });
}

}  // namespace

void launch_make_block_mask(const Problem& problem, const BoolMask& mask, const Launch& launch) {
  const int64_t matrices = int64_t{mask.leading[0]} * mask.leading[1] * mask.leading[2];
  const int64_t tiles = matrices * divide_up(mask.rows, kTile) * divide_up(mask.columns, kTile);
  make_block_mask_kernel<<<tiles, kWarps * kWarp, 0, launch.stream>>>(problem, mask);
}

void launch_make_window_mask(const Problem& problem, const Launch& launch) {
  const int64_t diagonals = divide_up(problem.queries, kTile) + divide_up(problem.keys, kTile) - 1;
  make_window_mask_kernel<<<diagonals, kWarps * kWarp, 0, launch.stream>>>(problem);
}

}  // namespace leanops::cuda::attention
