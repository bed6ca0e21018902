#pragma once

// What forward and backward share: how the weights of one head are cut into tiles, and the scores and mask of a tile.

#include <ATen/Parallel.h>

#include <array>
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

/// The sizes of a call, and its operands. Threads share it.
struct Tiling {
  explicit Tiling(const ops::attention::Args& attention)
      : query(attention.query, attention.query),
        key(attention.key, attention.query),
        value(attention.value, attention.query),
        bias(attention.attn_mask && attention.attn_mask->is_floating_point() ? *attention.attn_mask : at::Tensor(),
             attention.query),
        seen(or_undefined(bool_mask_of(attention)), attention.query),
        queries(attention.query.size(-2)),
        keys(attention.key.size(-2)),
        width(attention.query.size(-1)),
        value_width(attention.value.size(-1)),
        heads(attention.query.numel() / (queries * width)),
        is_causal(attention.is_causal),
        scale(attention.scale()),
        masking(attention.masking),
        rounds_sum(masking.rounds_sum_with(attention.attn_mask)),
        dropout(attention.mask, MemoryOrder(C10_AS_INTARRAYREF_SLOW(attention.weights_shape()))) {}

  int64_t query_blocks() const { return divide_up(queries, kTileQueries); }
  int64_t key_blocks() const { return divide_up(keys, kTileKeys); }
  int64_t most_rows() const { return block(0, 0).rows(); }
  int64_t most_columns() const { return std::min(kTileKeys, padded_keys()); }
  int64_t padded_keys() const { return round_up(keys, kKeyPadding); }

  /// A tile that has its queries, and no keys yet.
  Tile block(int64_t head, int64_t number) const {
    return {head, number * kTileQueries, std::min(kTileQueries, queries - number * kTileQueries)};
  }

  /// Leaves out the keys that a causal mask hides from the whole block, and so may have none.
  Tile tile(Tile block, int64_t first_key) const {
    const int64_t end = is_causal ? std::min(keys, block.first_query + block.queries) : keys;
    block.first_key = first_key;
    block.keys = std::clamp<int64_t>(end - first_key, 0, kTileKeys);
    return block;
  }

  template <class Body>
  void for_each_tile(const Tile& block, const Body& body) const {
    for (Tile next = tile(block, 0); next.keys > 0; next = tile(block, next.first_key + kTileKeys)) body(next);
  }

  /// Whether a thread may keep `numbers` for each key of a head: they are few, or fewer than torch's weights take.
  bool has_room_for(int64_t numbers) const {
    constexpr int64_t kFew = 1 << 20;
    return numbers * keys <= kFew || numbers <= 2 * queries;
  }

  Heads query, key, value, bias, seen;
  int64_t queries, keys, width, value_width, heads;
  bool is_causal;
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
  void zero() const { memory_.zero_from(0); }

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
    const int64_t position = tile.head * tiling_.keys + tile.first_key;
    if (std::exchange(loaded_[tiles_.slot_of(tile)], position) != position) {
      source_.read(kAsRows ? slot : rows_, tile.head, tile.first_key);
      if (!kAsRows) transpose<T>(slot, rows_);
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
      const int64_t seen = tiling_.is_causal ? tile.first_query + row + 1 - tile.first_key : tile.keys;
      std::fill(scores[row] + std::clamp<int64_t>(seen, 0, tile.keys), scores[row] + scores.columns, kHidden<T>);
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
    const int64_t query = tile.head * tiling_.queries + tile.first_query + row;
    return mask_reader_.read(query * tiling_.keys + tile.first_key, tile.keys);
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

/// Calls `body(begin, end)` on each thread's share of the tasks. Even one task runs in a parallel region: outside one,
/// BLAS would split its matmuls by the number of threads, and their bits would follow.
template <class Body>
void share_out(int64_t tasks, const Body& body) {
  at::parallel_for(0, std::max<int64_t>(tasks, 2), 1, [&](int64_t begin, int64_t end) {
    if (begin < tasks) body(begin, std::min(end, tasks));
  });
}

}  // namespace leanops::cpu::CPU_CAPABILITY
