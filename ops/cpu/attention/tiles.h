#pragma once

// What forward and backward share: how the weights of one head are cut into tiles, and the scores and mask of a tile.

#include <limits>

#include "ops/attention/backend.h"
#include "ops/cpu/attention/matrices.h"
#include "ops/cpu/mask.h"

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

/// The sizes of a call, and its operands. Threads share it.
struct Tiling {
  explicit Tiling(const Attention& attention)
      : query(attention.query, attention.query),
        key(attention.key, attention.query),
        value(attention.value, attention.query),
        attn_mask(attention.attn_mask, attention.query),
        queries(attention.query.size(-2)),
        keys(attention.key.size(-2)),
        width(attention.query.size(-1)),
        value_width(attention.value.size(-1)),
        heads(attention.query.numel() / (queries * width)),
        is_causal(attention.is_causal),
        scale(attention.scale()),
        dropout(attention.mask, MemoryOrder(C10_AS_INTARRAYREF_SLOW(with_width(attention.query, keys)))) {}

  int64_t query_blocks() const { return divide_up(queries, kTileQueries); }
  int64_t key_blocks() const { return divide_up(keys, kTileKeys); }
  int64_t most_rows() const { return block(0, 0).rows(); }
  int64_t most_columns() const { return std::min(kTileKeys, padded_keys()); }
  int64_t padded_keys() const { return round_up(keys, kKeyPadding); }

  /// A tile that has its queries, and no keys yet.
  Tile block(int64_t head, int64_t number) const {
    return {head, number * kTileQueries, std::min(kTileQueries, queries - number * kTileQueries)};
  }

  /// Leaves out the keys that a causal mask hides from the whole block.
  template <class Body>
  void for_each_tile(Tile tile, const Body& body) const {
    const int64_t end = is_causal ? std::min(keys, tile.first_query + tile.queries) : keys;
    for (tile.first_key = 0; tile.first_key < end; tile.first_key += kTileKeys) {
      tile.keys = std::min(kTileKeys, end - tile.first_key);
      body(tile);
    }
  }

  Heads query, key, value, attn_mask;
  int64_t queries, keys, width, value_width, heads;
  bool is_causal;
  double scale;
  MaskSource dropout;
};

/// A matrix with a column for each key of a head, stored tile after tile.
template <class T>
class KeyColumns {
 public:
  KeyColumns(const Tiling& tiling, int64_t height)
      : height_(height), tiles_(tiling.key_blocks() * height, tiling.most_columns()) {}

  Matrix<T> of(const Tile& tile) const { return part(tile.first_key, tile.columns()); }

  void zero() const { tiles_.zero_from(0); }

  void set(const Matrix<T>& key_rows) const {
    for_each_part(key_rows, [](const Matrix<T>& columns, const Matrix<T>& rows) { transpose(columns, rows); });
  }

  void get(const Matrix<T>& key_rows) const {
    for_each_part(key_rows, [](const Matrix<T>& columns, const Matrix<T>& rows) { transpose(rows, columns); });
  }

 private:
  Matrix<T> part(int64_t first_key, int64_t keys) const {
    return tiles_.part(first_key / kTileKeys * height_, height_, keys);
  }

  template <class Body>
  void for_each_part(const Matrix<T>& key_rows, const Body& body) const {
    for (int64_t first = 0; first < key_rows.rows; first += kTileKeys) {
      const int64_t keys = std::min(kTileKeys, key_rows.rows - first);
      body(part(first, keys), key_rows.part(first, keys, height_));
    }
  }

  int64_t height_;
  Scratch<T> tiles_;
};

/// One thread's means to compute scores and dropout masks. Both directions use it, and so get the same bits.
template <class T>
class Scorer {
 public:
  explicit Scorer(const Tiling& tiling)
      : tiling_(tiling),
        query_(tiling.most_rows(), tiling.width),
        key_rows_(tiling.padded_keys(), tiling.width),
        key_columns_(tiling, tiling.width),
        mask_reader_(tiling.dropout) {}

  void start_head(int64_t head) const {
    tiling_.key.read(key_rows_, head, 0);
    key_columns_.set(key_rows_);
  }

  /// Returns the block's queries, times the scale.
  Matrix<T> start_block(const Tile& block) const {
    const Matrix<T> query = query_of(block);
    tiling_.query.read(query, block.head, block.first_query);
    for (int64_t row = 0; row < block.queries; ++row) scale_row(query[row], query.columns, T(tiling_.scale));
    return query;
  }

  Matrix<T> key_of(const Tile& tile) const { return key_rows_.part(tile.first_key, tile.columns(), tiling_.width); }

  /// -inf for hidden and padding keys, and 0 in padding rows.
  void score(const Matrix<T>& scores, const Tile& tile) const {
    multiply(Into::kOverwrite, scores, query_of(tile), key_columns_.of(tile));
    if (tiling_.attn_mask.defined()) add_attn_mask(scores, tile);
    for (int64_t row = 0; row < tile.queries; ++row) {
      const int64_t seen = tiling_.is_causal ? tile.first_query + row + 1 - tile.first_key : tile.keys;
      std::fill(scores[row] + std::clamp<int64_t>(seen, 0, tile.keys), scores[row] + scores.columns, kHidden<T>);
    }
    scores.zero_from(tile.queries);
  }

  /// The dropout mask of a row of the tile, as MaskReader gives it.
  const uint8_t* kept_in(const Tile& tile, int64_t row) {
    const int64_t query = tile.head * tiling_.queries + tile.first_query + row;
    return mask_reader_.read(query * tiling_.keys + tile.first_key, tile.keys);
  }

 private:
  Matrix<T> query_of(const Tile& tile) const { return query_.part(tile.rows(), tiling_.width); }

  void add_attn_mask(const Matrix<T>& scores, const Tile& tile) const {
    const Heads& mask = tiling_.attn_mask;
    const int64_t stride = mask.column_stride(), keys = tile.keys;
    const auto add_rows = [&](auto type) {
      using Element = decltype(type);
      alignas(64) T addends[kTileKeys];
      const Element* converted = nullptr;  // A padding mask has one row for all queries.
      mask.for_each_row<const Element>(tile.head, tile.first_query, tile.first_key, tile.queries,
                                       [&](int64_t row, const Element* from) {
                                         if (from != std::exchange(converted, from))
                                           as_addends(addends, from, stride, keys);
                                         T* __restrict to = scores[row];
                                         for (int64_t i = 0; i < keys; ++i) to[i] += addends[i];
                                       });
    };
    mask.dtype() == at::kBool ? add_rows(uint8_t{}) : with_dtype(mask.dtype(), add_rows);
  }

  template <class Element>
  static void as_addends(T* __restrict to, const Element* from, int64_t stride, int64_t count) {
    if constexpr (std::is_same_v<Element, uint8_t>) {
      for (int64_t i = 0; i < count; ++i) to[i] = from[i * stride] ? T{0} : kHidden<T>;
    } else {
      convert(to, from, stride, count);
    }
  }

  const Tiling& tiling_;
  Scratch<T> query_, key_rows_;
  KeyColumns<T> key_columns_;
  MaskReader mask_reader_;
};

/// exp(score - shift). torch's own tiled attention uses this approximation too.
template <class T>
LEANOPS_INLINE Vec<T> weights_at(const T* scores, const Vec<T>& shift) {
  return (Vec<T>::loadu(scores) - shift).exp_u20();
}

template <class T>
LEANOPS_INLINE T add_lanes(const Vec<T>& lanes) {
  return at::vec::vec_reduce_all<T>([](const Vec<T>& a, const Vec<T>& b) { return a + b; }, lanes);
}

/// Calls `body(begin, end)` on each thread's share of the tasks. Even one task runs in a parallel region: outside one,
/// BLAS would split its products by the number of threads, and their bits would follow.
template <class Body>
void share_out(int64_t tasks, const Body& body) {
  at::parallel_for(0, std::max<int64_t>(tasks, 2), 1, [&](int64_t begin, int64_t end) {
    if (begin < tasks) body(begin, std::min(end, tasks));
  });
}

}  // namespace leanops::cpu::CPU_CAPABILITY
