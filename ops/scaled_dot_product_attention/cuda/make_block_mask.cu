#include "ops/scaled_dot_product_attention/cuda/block_mask.cuh"

namespace leanops::cuda::attention {
namespace {

constexpr int kWarps = 8, kRowsPerWarp = kTile / kWarps;

struct MaskSizes {
  int leading[kLeading], rows, columns;
};

LEANOPS_INLINE uint64_t ballot(bool low, bool high) {
  return __ballot_sync(kAllLanes, low) | uint64_t{__ballot_sync(kAllLanes, high)} << kWarp;
}

/// A block takes a tile. Past its edge the mask repeats, which also broadcasts a mask of one row or column.
__global__ void __launch_bounds__(kWarps* kWarp)
    make_block_mask_kernel(const __grid_constant__ Matrices mask, const __grid_constant__ MaskSizes sizes,
                           TileState* tile_states, TileBits* bits, bool skips_tiles) {
  const uint32_t across = tiles_in(sizes.columns), down = tiles_in(sizes.rows), band = blockIdx.x / across;
  const int first_row = band % down * kTile, first_column = blockIdx.x % across * kTile,
            first = threadIdx.x / kWarp * kRowsPerWarp;
  const uint8_t* matrix =
      static_cast<const uint8_t*>(mask.data) + Head::numbered(band / down, sizes.leading).offset(mask.strides);
  uint8_t bytes[kRowsPerWarp][2];
#pragma unroll
  for (int r = 0; r < kRowsPerWarp; ++r) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      bytes[r][side] = matrix[min(first_row + first + r, sizes.rows - 1) * mask.strides.row +
                              min(first_column + side * kWarp + lane(), sizes.columns - 1) * mask.strides.column];
    }
  }
  __shared__ uint64_t by_query[kTile];
#pragma unroll
  for (int r = 0; r < kRowsPerWarp; ++r) {
    const uint64_t row = ballot(bytes[r][0], bytes[r][1]);
    if (lane() == 0) bits[blockIdx.x].by_query[first + r] = by_query[first + r] = row;
  }
  __syncthreads();
  const uint64_t upper = by_query[lane()], lower = by_query[lane() + kWarp];
#pragma unroll
  for (int key = first; key < first + kRowsPerWarp; ++key) {
    const uint64_t column = ballot(upper >> key & 1, lower >> key & 1);
    if (lane() == 0) bits[blockIdx.x].by_key[key] = column;
  }
  const bool any = __any_sync(kAllLanes, (upper | lower) != 0), all = __all_sync(kAllLanes, ~(upper & lower) == 0);
  if (threadIdx.x == 0)
    tile_states[blockIdx.x] = all ? TileState::kFull : any || !skips_tiles ? TileState::kPartial : TileState::kHidden;
}

}  // namespace

void launch_make_block_mask(const Matrices& mask, const int (&leading)[kLeading], int rows, int columns,
                            const BlockMask& block_mask, const Launch& launch) {
  const int64_t tiles =
      int64_t{leading[0]} * leading[1] * leading[2] * divide_up(rows, kTile) * divide_up(columns, kTile);
  make_block_mask_kernel<<<tiles, kWarps * kWarp, 0, launch.stream>>>(
      mask, {{leading[0], leading[1], leading[2]}, rows, columns}, block_mask.tile_states, block_mask.bits,
      !block_mask.fills);
}

}  // namespace leanops::cuda::attention
