#include "ops/scaled_dot_product_attention/cuda/dropout.cuh"

namespace leanops::cuda::attention {
namespace {

constexpr int kTilesPerBlock = 8;

/// A block takes some neighbouring tiles of one row, and leaves out those that are hidden.
__global__ void __launch_bounds__(kGroupThreads) make_dropout_bits_kernel(const __grid_constant__ Problem problem) {
  const uint32_t across = tiles_in(problem.keys), down = tiles_in(problem.queries);
  const uint32_t parts = (across + kTilesPerBlock - 1) / kTilesPerBlock, row = blockIdx.x / parts;
  const int query_tile = row % down, first = blockIdx.x % parts * kTilesPerBlock;
  const Head head(problem, HeadIndex::numbered(row / down, problem.leading), problem.is_packed());
  if (head.queries.misses(query_tile)) return;
  const Line<Rows::kQueries> line(problem, head, query_tile);
  const int64_t index = own_index(problem.dropout, head, {query_tile, 0});
  DropoutBits* dropout_bits = problem.dropout.stored + head.query_tile_number(problem, query_tile) * across;
#pragma unroll 1
  for (int tile = first; tile < min(first + kTilesPerBlock, across); ++tile) {
    if (line[tile] != TileState::kHidden)
      dropout_bits[tile].words[threadIdx.x] = word_at(problem.dropout, index + tile * kTile);
  }
}

}  // namespace

void launch_make_dropout_bits(const Problem& problem, const Launch& launch) {
  const int64_t rows = problem.heads() * divide_up(problem.queries, kTile);
  make_dropout_bits_kernel<<<rows * divide_up(problem.keys, kTilesPerBlock * kTile), kGroupThreads, 0, launch.stream>>>(
      problem);
}

}  // namespace leanops::cuda::attention
