#pragma once

// What forward and backward share: how the weights of one head are cut into tiles, and the scores and mask of a tile.

#include <ATen/Parallel.h>

#include <array>
#include <atomic>
#include <limits>

#include "ops/cpu/mask.h"
#include "ops/scaled_dot_product_attention/args.h"
#include "ops/scaled_dot_product_attention/cpu/matrices.h"

namespace leanops::cpu::CPU_CAPABILITY {

/// Backward's two tiles, with their operands, fit a 512 KiB cache. Tall tiles pass over the keys less often.
constexpr int64_t kTileQueries = 192, kTileKeys = 128;
static_assert(kTileKeys <= kSpan, "the mask comes a span at a time");

/// Tiles are padded to multiples of these. Loops then have no tails, and brgemm compiles kernels for few shapes.
constexpr int64_t kQueryPadding = 8, kKeyPadding = 16;

template <class T>
constexpr T kHidden = -std::numeric_limits<T>::infinity();

struct Tile {
  int64_t head, first_query, queries, first_key = 0, keys = 0;

  int64_t rows() const { return round_up(queries, kQueryPadding); }
  int64_t columns() const { return round_up(keys, kKeyPadding); }
};

/// Calls `body(begin, end)` on each thread's share of the tasks. Even one task runs in a parallel region: outside one,
/// BLAS would split its matmuls by the number of threads, and their bits would follow.
template <class Body>
void share_out(int64_t tasks, const Body& body) {
  at::parallel_for(0, std::max<int64_t>(tasks, 2), 1, [&](int64_t begin, int64_t end) {
    if (begin < tasks) body(begin, std::min(end, tasks));
  });
}

/// The sizes of a call, and its operands. Threads share it. A head's tiles start at its sequence's first positions.
struct Tiling {
  explicit Tiling(const ops::attention::Args& attention)
      : shape(C10_AS_INTARRAYREF_SLOW(attention.weights_shape())),
        extents(attention.sequences.are_given()
                    ? std::make_optional<ops::attention::Extents>(attention.sequences, attention.query, attention.key)
                    : std::nullopt),
        query(like_query(attention.query)),
        key(like_key(attention.key)),
        value(like_key(attention.value)),
        bias(attention.attn_mask && attention.attn_mask->is_floating_point() ? *attention.attn_mask : at::Tensor(),
             shape),
        seen(or_undefined(bool_mask_of(attention)), shape),
        queries(extents ? longest(extents->queries) : shape.end()[-2]),
        keys(extents ? longest(extents->keys) : shape.back()),
        width(attention.query.size(-1)),
        value_width(attention.value.size(-1)),
        heads(c10::multiply_integers(shape.begin(), shape.end() - 2)),
        query_rows(attention.query.size(-2)),
        reach_back(attention.masking.sliding.left.value_or(shape.end()[-2])),
        reach_ahead(attention.is_causal ? 0 : attention.masking.sliding.right.value_or(shape.back())),
        scale(attention.scale()),
        masking(attention.masking),
        rounds_sum(masking.rounds_sum_with(attention.attn_mask)),
        dropout(attention.mask, MemoryOrder(at::IntArrayRef(shape))) {}

  Tiling(const Tiling&) = delete;
  Tiling& operator=(const Tiling&) = delete;

  static int64_t longest(const std::vector<Extent>& all) {
    const auto is_shorter = [](const Extent& a, const Extent& b) { return a.length() < b.length(); };
    return std::max_element(all.begin(), all.end(), is_shorter)->length();
  }

  Heads like_query(const at::Tensor& x) const { return extents ? Heads(x, shape, extents->queries) : Heads(x, shape); }
  Heads like_key(const at::Tensor& x) const { return extents ? Heads(x, shape, extents->keys) : Heads(x, shape); }

  Extent queries_of(int64_t head) const { return extents ? extents->queries[head / shape[1]] : Extent{0, queries, 0}; }
  Extent keys_of(int64_t head) const { return extents ? extents->keys[head / shape[1]] : Extent{0, keys, 0}; }

  /// The place of the tile's first query among the rows of all heads, as in the logsumexp.
  int64_t first_row(const Tile& tile) const {
    return (extents ? tile.head % shape[1] : tile.head) * query_rows + queries_of(tile.head).row_at(tile.first_query);
  }

  int64_t query_blocks() const { return divide_up(queries, kTileQueries); }
  int64_t key_blocks() const { return divide_up(keys, kTileKeys); }
  int64_t most_rows() const { return std::min(kTileQueries, round_up(queries, kQueryPadding)); }
  int64_t most_columns() const { return std::min(kTileKeys, round_up(keys, kKeyPadding)); }

  /// A tile that has its queries, which may be none, and no keys yet.
  Tile block(int64_t head, int64_t number) const {
    const Extent extent = queries_of(head);
    const int64_t first = extent.begin + number * kTileQueries;
    return {head, first, std::clamp<int64_t>(extent.end - first, 0, kTileQueries)};
  }

  /// A tile that has all of its keys, which may be none, and no queries.
  Tile whole_keys(int64_t head, int64_t first_key) const {
    return {head, 0, 0, first_key, std::clamp<int64_t>(keys_of(head).end - first_key, 0, kTileKeys)};
  }

  /// Leaves out the keys that lie too far ahead for the whole block. It has none if they all lie too far back.
  Tile tile(Tile block, int64_t first_key) const {
    const int64_t end = std::min(keys_of(block.head).end, block.first_query + block.queries + reach_ahead);
    const bool is_seen = block.queries > 0 && first_key + kTileKeys > block.first_query - reach_back;
    block.first_key = first_key;
    block.keys = is_seen ? std::clamp<int64_t>(end - first_key, 0, kTileKeys) : 0;
    return block;
  }

  template <class Body>
  void for_each_tile(const Tile& block, const Body& body) const {
    const int64_t begin = keys_of(block.head).begin;
    const int64_t skipped = std::max<int64_t>(block.first_query - reach_back - begin, 0) / kTileKeys * kTileKeys;
    for (Tile next = tile(block, begin + skipped); next.keys > 0; next = tile(block, next.first_key + kTileKeys))
      body(next);
  }

  /// As `share_out`. Sequences differ in length, so there each thread takes a few tasks whenever it is free.
  template <class Body>
  void share(int64_t tasks, const Body& body) const {
    const int64_t threads = at::get_num_threads();
    if (!extents || threads == 1) return share_out(tasks, body);
    constexpr int64_t kTurns = 16;
    const int64_t step = divide_up(tasks, kTurns * threads);
    std::atomic<int64_t> next = 0;
    share_out(threads, [&](int64_t, int64_t) {
      for (int64_t begin = next.fetch_add(step); begin < tasks; begin = next.fetch_add(step))
        body(begin, std::min(begin + step, tasks));
    });
  }

  /// Whether a thread may keep `numbers` for each key of a head: they are few, or fewer than torch's weights take.
  bool has_room_for(int64_t numbers) const {
    constexpr int64_t kFew = 1 << 20;
    return numbers * keys <= kFew || numbers <= 2 * queries;
  }

  at::DimVector shape;  // of the weights
  std::optional<ops::attention::Extents> extents;
  Heads query, key, value, bias, seen;
  int64_t queries, keys;  // the most that a head has
  int64_t width, value_width, heads, query_rows;
  int64_t reach_back, reach_ahead;  // by the sliding window and the causal mask
  double scale;
  ops::attention::Masking masking;
  bool rounds_sum;
  MaskSource dropout;
};

/// Whether a thread keeps a matrix for each tile of a head's keys, or has one that the tiles take in turn.
enum class Keep : bool { kOneTile, kAllTiles };

template <class T>
class PerTile {
 public:
  PerTile(const Tiling& tiling, Keep keep, int64_t rows, int64_t columns)
      : slots_(keep == Keep::kAllTiles ? tiling.key_blocks() : 1), rows_(rows), memory_(slots_ * rows, columns) {}

  int64_t slots() const { return slots_; }
  int64_t slot_of(const Tile& tile) const { return tile.first_key / kTileKeys % slots_; }
  Matrix<T> operator[](const Tile& tile) const { return memory_.part(slot_of(tile) * rows_, rows_, memory_.columns); }

 private:
  int64_t slots_, rows_;
  Scratch<T> memory_;
};

enum class KeysAs : bool { kRows, kColumns };

/// The tiles of key or value in the compute type. Each is converted when it is asked for, unless it is still there.
template <class T, KeysAs kLayout>
class KeyTiles {
 public:
  KeyTiles(const Tiling& tiling, Keep keep, const Heads& source, int64_t width)
      : tiling_(tiling),
        source_(source),
        width_(width),
        tiles_(tiling, keep, kAsRows ? tiling.most_columns() : width, kAsRows ? width : tiling.most_columns()),
        rows_(kAsRows ? 0 : tiling.most_columns(), width),
        loaded_(tiles_.slots(), -1) {}

  Matrix<T> operator()(const Tile& tile) {
    const Matrix<T> slot = tiles_[tile];
    const int64_t position = tile.head * tiling_.shape.back() + tile.first_key;
    if (std::exchange(loaded_[tiles_.slot_of(tile)], position) != position) {
      const int64_t count = tiling_.whole_keys(tile.head, tile.first_key).columns();
      const Matrix<T> rows = (kAsRows ? slot : rows_).part(count, width_);
      source_.read(rows, tile.head, tile.first_key);
      if (!kAsRows) transpose<T>(slot, rows);
    }
    return kAsRows ? slot.part(tile.columns(), width_) : slot.part(width_, tile.columns());
  }

 private:
  static constexpr bool kAsRows = kLayout == KeysAs::kRows;

  const Tiling& tiling_;
  const Heads& source_;
  int64_t width_;
  PerTile<T> tiles_;
  Scratch<T> rows_;
  std::vector<int64_t> loaded_;
};

/// Computes one thread's scores and dropout masks. Both directions use it, and so get the same bits.
template <class T>
class Scorer {
 public:
  Scorer(const Tiling& tiling, Keep keep)
      : tiling_(tiling),
        query_(tiling.most_rows(), tiling.width),
        key_(tiling, keep, tiling.key, tiling.width),
        mask_reader_(tiling.dropout) {}

  /// Returns the block's queries, times the scale.
  Matrix<T> start_block(const Tile& block) const {
    const Matrix<T> query = query_of(block);
    tiling_.query.read(query, block.head, block.first_query);
    for (int64_t row = 0; row < block.queries; ++row) scale_row(query[row], query.columns, T(tiling_.scale));
    return query;
  }

  /// -inf for hidden and padding keys, and 0 in padding rows.
  void score(const Matrix<T>& scores, const Tile& tile) {
    multiply(Into::kOverwrite, scores, query_of(tile), key_(tile));
    if (tiling_.bias.defined()) add_bias(scores, tile);
    if (tiling_.seen.defined()) fill_hidden(scores, tile, tiling_.masking.fill.value_or(kHidden<T>));
    for (int64_t row = 0; row < tile.queries; ++row) {
      const auto column = [&](int64_t ahead) {
        return scores[row] + std::clamp<int64_t>(tile.first_query + row + ahead - tile.first_key, 0, tile.keys);
      };
      std::fill(scores[row], column(-tiling_.reach_back), kHidden<T>);
      std::fill(column(tiling_.reach_ahead + 1), scores[row] + scores.columns, kHidden<T>);
    }
    scores.zero_from(tile.queries);
  }

  /// Overwrites whatever the bool mask hides, NaN too.
  void fill_hidden(const Matrix<T>& matrix, const Tile& tile, T fill) const {
    const int64_t stride = tiling_.seen.column_stride(), keys = tile.keys;
    tiling_.seen.for_each_row<const uint8_t>(tile.head, tile.first_query, tile.first_key, tile.queries,
                                             [&](int64_t row, const uint8_t* __restrict seen) {
                                               T* __restrict to = matrix[row];
                                               if (stride == 1) {  // so that the compiler vectorises it
                                                 for (int64_t i = 0; i < keys; ++i) to[i] = seen[i] ? to[i] : fill;
                                               } else {
                                                 for (int64_t i = 0; i < keys; ++i)
                                                   to[i] = seen[i * stride] ? to[i] : fill;
                                               }
                                             });
  }

  /// The dropout mask of a row of the tile, as MaskReader gives it.
  const uint8_t* kept_in(const Tile& tile, int64_t row) {
    if (!tiling_.dropout.drops) return kAllKept.data();
    const int64_t query = tile.head * tiling_.shape.end()[-2] + tile.first_query + row;
    return mask_reader_.read(query * tiling_.shape.back() + tile.first_key, tile.keys);
  }

 private:
  static constexpr std::array<uint8_t, kTileKeys> kAllKept = [] {
    std::array<uint8_t, kTileKeys> bytes{};
    for (uint8_t& byte : bytes) byte = 0xFF;
    return bytes;
  }();

  Matrix<T> query_of(const Tile& tile) const { return query_.part(tile.rows(), tiling_.width); }

  void add_bias(const Matrix<T>& scores, const Tile& tile) const {
    const Heads& bias = tiling_.bias;
    const int64_t stride = bias.column_stride(), keys = tile.keys;
    with_dtype(bias.dtype(), [&](auto type) {
      using Element = decltype(type);
      alignas(64) T addends[kTileKeys];
      const Element* converted = nullptr;  // A padding mask has one row for all queries.
      bias.for_each_row<const Element>(tile.head, tile.first_query, tile.first_key, tile.queries,
                                       [&](int64_t row, const Element* from) {
                                         if (from != std::exchange(converted, from))
                                           convert(addends, from, stride, keys);
                                         T* __restrict to = scores[row];
                                         for (int64_t i = 0; i < keys; ++i) to[i] += addends[i];
                                         if (!tiling_.rounds_sum) return;
                                         alignas(64) Element rounded[kTileKeys];
                                         at::vec::convert(to, rounded, keys);
                                         at::vec::convert(rounded, to, keys);
                                       });
    });
  }

  const Tiling& tiling_;
  Scratch<T> query_;
  KeyTiles<T, KeysAs::kColumns> key_;
  MaskReader mask_reader_;
};

/// exp(score - shift). torch's own flash attention uses this approximation too.
template <class T>
LEANOPS_INLINE Vec<T> weights_at(const T* scores, const Vec<T>& shift) {
  return (Vec<T>::loadu(scores) - shift).exp_u20();
}

template <class T>
LEANOPS_INLINE T add_lanes(const Vec<T>& lanes) {
  return at::vec::vec_reduce_all<T>([](const Vec<T>& a, const Vec<T>& b) { return a + b; }, lanes);
}

/// Under a causal mask one end costs most, so taking from the two ends in turn evens out the threads' shares.
constexpr int64_t from_both_ends(int64_t task, int64_t count) {
  return task % 2 == 0 ? task / 2 : count - 1 - task / 2;
}

}  // namespace leanops::cpu::CPU_CAPABILITY
