#pragma once

// The way through the weights that three kernels share. Each group of a block keeps one row of tiles, or one column.
// The operands of the other dimension stream past them in two stages, so one tile loads while another is worked on.

#include "ops/scaled_dot_product_attention/cuda/dropout.cuh"
#include "ops/scaled_dot_product_attention/cuda/mma.cuh"
#include "ops/scaled_dot_product_attention/cuda/plans.cuh"

namespace leanops::cuda::attention {

/// A tile whose operands are in shared memory.
struct Step {
  Tile tile;
  bool is_partial;
  int stage;
  uint32_t first, second;  // the key and value, or the query and the gradient of the output
};

/// Each group keeps `kOwnTiles` of operands. `kExtraBytes` are the kernel's to use.
template <class P, int kGroups, Rows kRows, int kOwnTiles, int kExtraBytes = 0>
class Sweep {
 public:
  static constexpr Layout layout_for(int groups) { return {P::kTileBytes, groups, kOwnTiles, kExtraBytes}; }

  /// The block takes some of one head's tiles.
  LEANOPS_INLINE explicit Sweep(const Problem& problem)
      : problem_(problem), head_(problem, index_of_head(problem), P::kPacked), group_(group<kGroups>()) {
    // Under a causal mask the last queries and the first keys have most to do, so they start first.
    const uint32_t blocks = blocks_of_head(problem), block = blockIdx.x % blocks;
    first_tile_ = own_range().first_tile() + (kByQuery ? blocks - 1 - block : block) * kGroups;
  }

  /// If the block keeps keys, this is the first head of queries that shares them.
  LEANOPS_INLINE const Head& head() const { return head_; }
  /// Whether the block's tiles lie past the end of a packed sequence.
  LEANOPS_INLINE bool is_idle() const { return P::kPacked && first_tile_ * kTile >= own_range().end; }
  LEANOPS_INLINE int own_tile() const { return first_tile_ + group_; }
  LEANOPS_INLINE int first_row() const { return own_tile() * kTile; }
  LEANOPS_INLINE char* own(int which) const { return shared_memory() + layout().own(group_, which); }
  LEANOPS_INLINE char* extra() const { return shared_memory() + layout().extra(); }

  LEANOPS_INLINE void start_own(int which, const Matrix& from) const {
    const Source source(from);
#pragma unroll
    for (int g = 0; g < kGroups; ++g) source.start(at(layout().own(g, which)), (first_tile_ + g) * kTile);
  }

  /// Calls `body(step)` on each tile of this head that the group sees. `start_extra(tile, stage)` may load more for a
  /// step, and `before()` runs once the first loads are on their way. Afterwards all of shared memory is free.
  template <class StartExtra, class Before, class Body>
  LEANOPS_INLINE void run(const Head& head, const Matrix& first, const Matrix& second, const StartExtra& start_extra,
                          const Before& before, const Body& body) const {
    const Source firsts(first), seconds(second);
    const Line<kRows> line(problem_, head, own_tile());
    const DropoutBitsSource<kRows> dropout_bits(problem_, head, own_tile());
    int begin = kByQuery || !problem_.is_causal ? 0 : first_tile_;
    int end = min(tiles_in(first.rows.end), kByQuery && problem_.is_causal ? first_tile_ + kGroups : INT_MAX);
    if (P::kPacked) {
      const SlidingWindow& window = problem_.window;
      begin = max(max(begin, first.rows.first_tile()), first_tile_ - tiles_in(kByQuery ? window.left : window.right));
      end = min(end, first_tile_ + kGroups + tiles_in(kByQuery ? window.right : window.left));
    }
    const auto is_hidden_from_all = [&](int position) {
      bool is_hidden = true;
#pragma unroll
      for (int g = 0; g < kGroups; ++g)
        is_hidden &= Line<kRows>(problem_, head, first_tile_ + g)[position] == TileState::kHidden;
      return is_hidden;
    };

    // The first iteration only starts loads.
    Step step{};
    bool is_seen = false;
    for (int next = begin, stage = 0, iteration = 0;; ++next, stage ^= 1, iteration = 1) {
      while (problem_.block_mask.tile_states && next < end && is_hidden_from_all(next)) ++next;
      const TileState state = next < end ? line[next] : TileState::kHidden;
      if (iteration > 0) finish_loads();
      const Step following{tile_at(own_tile(), next), state == TileState::kPartial, stage,
                           at(layout().streamed(stage, 0)), at(layout().streamed(stage, 1))};
      if (next < end) {
        firsts.start(following.first, next * kTile);
        seconds.start(following.second, next * kTile);
        start_extra(next, stage);
        if (state != TileState::kHidden) {
          P::start_bias(bias_in(stage), problem_, head, following.tile);
          dropout_bits.start(dropout_bits_in(stage), next);
        }
      }
      if (iteration == 0) before();
      if (is_seen) body(step);
      if (next >= end) break;
      step = following;
      is_seen = state != TileState::kHidden;
    }
    finish_loads();
  }

  /// Converts the step's q k^T to scores.
  LEANOPS_INLINE void score(Accumulator& scores, const Head& head, const Step& step) const {
    P::template add_bias<kRows>(scores, bias_in(step.stage), problem_, head, step.tile);
    if (step.is_partial) hide_unseen<kRows>(scores, problem_, head, step.tile, fills());
  }

  /// A finite fill has a weight, but passes no gradient on.
  LEANOPS_INLINE void zero_filled(Fragment& grad_scores, const Head& head, const Step& step) const {
    if (!fills() || !step.is_partial) return;
    for_each_bit([&](int row) { return unmasked_in_row<kRows>(problem_, head, step.tile, row); },
                 [&](int i, bool is_seen) { grad_scores[i / 2] &= is_seen ? ~0U : 0xFFFF0000U >> 16 * (i % 2); });
  }

  LEANOPS_INLINE Kept<kRows> kept(const Step& step) const { return Kept<kRows>(dropout_bits_in(step.stage)); }

 private:
  using Source = TileSource<P::kPanels, kGroups * kGroupThreads>;
  static constexpr bool kByQuery = kRows == Rows::kQueries;

  static constexpr LEANOPS_INLINE Layout layout() { return layout_for(kGroups); }
  static LEANOPS_INLINE uint32_t at(int offset) { return address_of(shared_memory()) + offset; }
  static LEANOPS_INLINE Tile tile_at(int own, int position) { return attention::tile_at<kRows>(own, position); }

  static LEANOPS_INLINE uint32_t blocks_of_head(const Problem& problem) {
    return (tiles_in(kByQuery ? problem.queries : problem.keys) + kGroups - 1) / kGroups;
  }
  static LEANOPS_INLINE HeadIndex index_of_head(const Problem& problem) {
    const uint32_t number = blockIdx.x / blocks_of_head(problem);
    return HeadIndex::numbered(kByQuery ? number : number * problem.heads_per_key, problem.leading);
  }

  LEANOPS_INLINE const Range& own_range() const { return kByQuery ? head_.queries : head_.keys; }
  LEANOPS_INLINE bool fills() const { return P::kBiased && problem_.block_mask.fills; }
  LEANOPS_INLINE uint32_t bias_in(int stage) const { return at(layout().bias(stage, group_)); }
  LEANOPS_INLINE DropoutBits& dropout_bits_in(int stage) const {
    return *reinterpret_cast<DropoutBits*>(shared_memory() + layout().dropout_bits(stage, group_));
  }

  const Problem& problem_;
  Head head_;
  int first_tile_, group_;
};

}  // namespace leanops::cuda::attention
