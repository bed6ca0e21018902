#include "ops/scaled_dot_product_attention/cuda/dropout.cuh"

namespace leanops::cuda::attention {
namespace {

constexpr int kTilesPerBlock = 8;
constexpr int kTileWords = kTile / kWordKeys;
static_assert(kTileWords * kTile == kGroupThreads, "a thread makes as many words as its block has tiles");

/// Makes one query's words in order. Where a row starts inside a Philox block, neighbouring words share one.
class WordRun {
 public:
  LEANOPS_INLINE uint32_t word_at(const Dropout& dropout, uint64_t index) {
    const uint64_t first = index / kVecSize;
    if (dropout.is_skewed && !has_shared_) shared_ = kept_in_blocks<1>(dropout, first) & kFirstBlock;
    const uint32_t fresh = kept_in_blocks<kWordBlocks>(dropout, first + dropout.is_skewed);
    if (!dropout.is_skewed) return fresh;
    const uint32_t word = shared_ | (fresh << kBlockBits & ~kFirstBlock);
    shared_ = fresh >> (kWordBlocks - 1) * kBlockBits & kFirstBlock;
    has_shared_ = true;
    return skewed_word(word, shared_, index % kVecSize);
  }

  LEANOPS_INLINE void skip() { has_shared_ = false; }

 private:
  static constexpr int kBlockBits = kVecSize / 2;  // in each half of a word
  static constexpr uint32_t kFirstBlock = ((1U << kBlockBits) - 1) * kBothHalves;

  uint32_t shared_ = 0;
  bool has_shared_ = false;
};

/// A block takes some neighbouring tiles of one row, and a thread half of one query's words in those. Hidden tiles are
/// left out, and a word past the query's last key is zero.
__global__ void __launch_bounds__(kGroupThreads) make_dropout_bits_kernel(const __grid_constant__ Problem problem) {
  const uint32_t across = tiles_in(problem.keys), down = tiles_in(problem.queries);
  const uint32_t parts = (across + kTilesPerBlock - 1) / kTilesPerBlock, row = blockIdx.x / parts;
  const int query_tile = row % down, part_start = blockIdx.x % parts * kTilesPerBlock;
  const Head head(problem, HeadIndex::numbered(row / down, problem.leading), problem.is_packed());
  if (head.queries.misses(query_tile)) return;
  const int first_tile = max(part_start, head.keys.first_tile());
  const int end_tile = min(tiles_in(head.keys.end), problem.is_causal ? query_tile + 1 : INT_MAX);
  const int tiles = min(part_start + kTilesPerBlock, end_tile) - first_tile;
  if (tiles <= 0) return;
  const Line<Rows::kQueries> line(problem, head, query_tile);
  const uint32_t seen_tiles =
      __ballot_sync(kAllLanes, lane() < tiles && line[first_tile + lane()] != TileState::kHidden);

  // A short sequence has work for only the first warps, so heads differ in which of the four schedulers gets those.
  const uint32_t thread = (threadIdx.x + row / down * kWarp) % kGroupThreads;
  const int query = query_tile * kTile + thread % kTile, first_key = first_tile * kTile;
  // Words and keys count from the first tile.
  const int keys_end = problem.is_causal ? min(head.keys.end, query + 1) : head.keys.end;
  const int keys_seen = head.queries.has(query) ? keys_end - first_key : 0;
  const int64_t index = index_at(problem.dropout, head, query, first_key);
  DropoutBits* stored = problem.dropout.stored + head.query_tile_number(problem, query_tile) * across + first_tile;
  uint32_t* own_words = stored->words + thread % kTile;
  const uint32_t first_word = thread / kTile * tiles;
  WordRun run;
#pragma unroll 1
  for (uint32_t word = first_word; word < first_word + tiles; ++word) {
    const uint32_t key = word * kWordKeys;
    const bool is_seen = (seen_tiles >> word / kTileWords & 1) != 0;
    uint32_t bits = 0;
    if (is_seen && static_cast<int>(key) < keys_seen) {
      bits = run.word_at(problem.dropout, index + key);
    } else {
      run.skip();
    }
    if (is_seen) own_words[word * kTile] = bits;
  }
}

}  // namespace

void launch_make_dropout_bits(const Problem& problem, const Launch& launch) {
  const int64_t rows = problem.heads() * divide_up(problem.queries, kTile);
  make_dropout_bits_kernel<<<rows * divide_up(problem.keys, kTilesPerBlock * kTile), kGroupThreads, 0, launch.stream>>>(
      problem);
}

}  // namespace leanops::cuda::attention
