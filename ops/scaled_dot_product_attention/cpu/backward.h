#pragma once

// Backward computes the weights and mask again, a block of queries at a time. A thread takes whole heads, or if those
// are too few or too long, the work is split: first by blocks of queries, then by tiles of keys. Both ways add the same
// matmuls in the same order, so no bit depends on which is taken, or on the number of threads.

#include "ops/scaled_dot_product_attention/cpu/shared_gradients.h"
#include "ops/scaled_dot_product_attention/cpu/tiles.h"

namespace leanops::cpu::CPU_CAPABILITY {

/// Where the threads of a backward pass read and write, besides the operands.
template <class T>
struct BackwardTensors {
  Heads grad;
  const T* logsumexp;
  int64_t rows;  // of the logsumexp
  Heads grad_query, grad_key, grad_value;
};

/// The way back through dropout and softmax for one query, in two passes over its keys. The first sums the weights and
/// their gradient. The saved output and logsumexp imply both sums, but a 16-bit output has lost digits, and so has the
/// logsumexp of a row that a mask fills with -1e9.
template <class T>
class SoftmaxGradient {
 public:
  SoftmaxGradient() = default;
  // The approximate exp loses NaN, so a logsumexp that is NaN goes into the sum.
  SoftmaxGradient(T logsumexp, T dropout_scale)
      : logsumexp_(logsumexp), dropout_scale_(dropout_scale), sum_(logsumexp * 0) {}

  /// Converts scores to weights that are not yet normalised, negated where dropped, and takes `grads` through dropout.
  __attribute__((flatten)) void absorb(T* scores, T* grads, int64_t count, const uint8_t* kept) {
    const Vec<T> logsumexp(logsumexp_), scale(dropout_scale_), sign(T{-0.0});
    Vec<T> sums(0), weighted(0);
    for (int64_t i = 0; i < count; i += Vec<T>::size()) {
      const Vec<T> weights = weights_at(scores + i, logsumexp);
      const Vec<T> grad = Vec<T>::loadu(grads + i) * factor_at(kept + i, scale);
      sums = sums + weights;
      weighted = at::vec::fmadd(weights, grad, weighted);
      (weights ^ sign ^ factor_at(kept + i, sign)).store(scores + i);
      grad.store(grads + i);
    }
    sum_ += add_lanes(sums);
    weighted_ += add_lanes(weighted);
  }

  /// Converts what `absorb` left to the weights after dropout, and the gradient of the scores.
  __attribute__((flatten)) void finish(T* weights, T* grads, int64_t count) const {
    const T inverse = sum_ == 0 ? 0 : 1 / sum_;
    const Vec<T> normaliser(inverse), scale(inverse * dropout_scale_), mean(inverse * weighted_), zero(0);
    for (int64_t i = 0; i < count; i += Vec<T>::size()) {
      const Vec<T> weight = Vec<T>::loadu(weights + i);
      (at::vec::clamp_min(weight, zero) * scale).store(weights + i);
      (weight.abs() * normaliser * (Vec<T>::loadu(grads + i) - mean)).store(grads + i);
    }
  }

 private:
  T logsumexp_ = 0, dropout_scale_ = 0, sum_ = 0, weighted_ = 0;
};

/// Runs one thread's backward pass. The gradients of key and value are kept transposed, so that no tile need be.
template <class T>
class AttentionBackward {
 public:
  /// `keep_keys` is for the keys, values and their gradients, and `keep_weights` for a block's weights.
  AttentionBackward(const Tiling& tiling, const BackwardTensors<T>& tensors, Keep keep_keys, Keep keep_weights)
      : tiling_(tiling),
        tensors_(tensors),
        keeps_weights_(keep_weights == Keep::kAllTiles),
        scorer_(tiling, keep_keys),
        key_(tiling, keep_keys, tiling.key, tiling.width),
        value_(tiling, keep_keys, tiling.value, tiling.value_width),
        grad_key_(tiling, keep_keys, tiling.width, tiling.most_columns()),
        grad_value_(tiling, keep_keys, tiling.value_width, tiling.most_columns()),
        weights_(tiling, keep_weights, tiling.most_rows(), tiling.most_columns()),
        grad_weights_(tiling, keep_weights, tiling.most_rows(), tiling.most_columns()),
        key_rows_(tiling.most_columns(), std::max(tiling.width, tiling.value_width)),
        grad_(tiling.most_rows(), tiling.value_width),
        grad_query_(tiling.most_rows(), tiling.width),
        grad_columns_(tiling.value_width, tiling.most_rows()),
        query_columns_(tiling.width, tiling.most_rows()) {}

  /// Needs all tiles kept. Adds to `grad_mask`, if that is defined.
  void run_head(int64_t head, const Heads& grad_mask) {
    const Extent keys = tiling_.keys_of(head);
    for (int64_t first_key = keys.begin; first_key < keys.end; first_key += kTileKeys) zero_keys(head, first_key);
    for (int64_t block = 0; block < tiling_.query_blocks(); ++block) {
      run_queries(tiling_.block(head, block), softmax_.data(), [&](const Tile& tile) { add_to_keys(tile, grad_mask); });
    }
    for (int64_t first_key = keys.begin; first_key < keys.end; first_key += kTileKeys) write_keys(head, first_key);
  }

  /// Writes a block of query's gradient, and leaves the sums of each of its queries in `softmax`. Calls `also(tile)`
  /// while each tile's weights and their gradient are at hand.
  template <class Also>
  void run_queries(const Tile& block, SoftmaxGradient<T>* softmax, const Also& also) {
    if (block.queries == 0) return;
    start_block(block);
    const T* logsumexp = tensors_.logsumexp + tiling_.first_row(block);
    for (int64_t row = 0; row < block.queries; ++row) softmax[row] = {logsumexp[row], T(tiling_.dropout.scale)};
    tiling_.for_each_tile(block, [&](const Tile& tile) { absorb(tile, softmax); });

    const Matrix<T> grad_query = grad_query_.part(block.rows(), tiling_.width);
    grad_query.zero_from(0);
    tiling_.for_each_tile(block, [&](const Tile& tile) {
      finish(tile, softmax, /*is_absorbed=*/keeps_weights_);
      if (tensors_.grad_query.defined()) multiply(Into::kAdd, grad_query, of(grad_weights_, tile), key_(tile));
      also(tile);
    });
    if (!tensors_.grad_query.defined()) return;
    for (int64_t row = 0; row < block.queries; ++row) scale_row(grad_query[row], tiling_.width, T(tiling_.scale));
    tensors_.grad_query.write(block.head, block.first_query, grad_query);
  }

  /// Writes a tile of the gradients of key and value, given what `run_queries` left for every query.
  void run_keys(int64_t head, int64_t first_key, const SoftmaxGradient<T>* softmax, const Heads& grad_mask) {
    zero_keys(head, first_key);
    for (int64_t block = 0; block < tiling_.query_blocks(); ++block) {
      const Tile tile = tiling_.tile(tiling_.block(head, block), first_key);
      if (tile.keys == 0) continue;
      start_block(tile);
      finish(tile, softmax + tiling_.first_row(tile), /*is_absorbed=*/false);
      add_to_keys(tile, grad_mask);
    }
    write_keys(head, first_key);
  }

 private:
  static Matrix<T> of(const PerTile<T>& tiles, const Tile& tile) {
    return tiles[tile].part(tile.rows(), tile.columns());
  }

  void start_block(const Tile& block) {
    const Matrix<T> grad = grad_.part(block.rows(), tiling_.value_width);
    transpose(query_columns_.part(tiling_.width, block.rows()), scorer_.start_block(block));
    tensors_.grad.read(grad, block.head, block.first_query);
    transpose(grad_columns_.part(grad.columns, block.rows()), grad);
  }

  void absorb(const Tile& tile, SoftmaxGradient<T>* softmax) {
    const Matrix<T> scores = of(weights_, tile), grad_kept = of(grad_weights_, tile);
    scorer_.score(scores, tile);
    multiply(Into::kOverwrite, grad_kept, grad_.part(tile.rows(), tiling_.value_width), value_(tile));
    grad_kept.zero_from(tile.queries);
    for (int64_t row = 0; row < tile.queries; ++row) {
      softmax[row].absorb(scores[row], grad_kept[row], scores.columns, scorer_.kept_in(tile, row));
    }
  }

  /// Leaves the tile's weights after dropout, and the gradient of its scores.
  void finish(const Tile& tile, const SoftmaxGradient<T>* softmax, bool is_absorbed) {
    if (!is_absorbed) {
      std::array<SoftmaxGradient<T>, kTileQueries> spare;
      std::copy_n(softmax, tile.queries, spare.begin());
      absorb(tile, spare.data());
    }
    const Matrix<T> kept = of(weights_, tile), grad_scores = of(grad_weights_, tile);
    for (int64_t row = 0; row < tile.queries; ++row) softmax[row].finish(kept[row], grad_scores[row], kept.columns);
    // A finite fill has a weight, but passes no gradient on.
    if (tiling_.masking.fill && tiling_.seen.defined()) scorer_.fill_hidden(grad_scores, tile, 0);
  }

  void add_to_keys(const Tile& tile, const Heads& grad_mask) const {
    const auto add = [&](const PerTile<T>& sums, const Scratch<T>& columns, const Matrix<T>& addends) {
      multiply(Into::kAdd, sums[tile].part(columns.rows, tile.columns()), columns.part(columns.rows, tile.rows()),
               addends);
    };
    const Matrix<T> grad_scores = of(grad_weights_, tile);
    if (tensors_.grad_value.defined()) add(grad_value_, grad_columns_, of(weights_, tile));
    if (tensors_.grad_key.defined()) add(grad_key_, query_columns_, grad_scores);
    if (!grad_mask.defined()) return;
    const int64_t stride = grad_mask.column_stride(), keys = tile.keys;
    grad_mask.for_each_row<T>(tile.head, tile.first_query, tile.first_key, tile.queries, [&](int64_t row, T* to) {
      const T* __restrict from = grad_scores[row];
      for (int64_t i = 0; i < keys; ++i) to[i * stride] += from[i];
    });
  }

  /// The sums for all of a tile's keys.
  Matrix<T> sums_in(const PerTile<T>& sums, int64_t head, int64_t first_key) const {
    const Tile tile = tiling_.whole_keys(head, first_key);
    return sums[tile].part(sums[tile].rows, tile.columns());
  }

  void zero_keys(int64_t head, int64_t first_key) const {
    sums_in(grad_key_, head, first_key).zero_from(0);
    sums_in(grad_value_, head, first_key).zero_from(0);
  }

  void write_keys(int64_t head, int64_t first_key) const {
    const auto write = [&](const Heads& to, const PerTile<T>& sums) {
      if (!to.defined()) return;
      const Matrix<T> columns = sums_in(sums, head, first_key), rows = key_rows_.part(columns.columns, columns.rows);
      transpose(rows, columns);
      to.write(head, first_key, rows);
    };
    write(tensors_.grad_key, grad_key_);
    write(tensors_.grad_value, grad_value_);
  }

  const Tiling& tiling_;
  const BackwardTensors<T>& tensors_;
  bool keeps_weights_;
  Scorer<T> scorer_;
  KeyTiles<T, KeysAs::kRows> key_;
  KeyTiles<T, KeysAs::kColumns> value_;
  PerTile<T> grad_key_, grad_value_, weights_, grad_weights_;
  Scratch<T> key_rows_, grad_, grad_query_, grad_columns_, query_columns_;
  std::array<SoftmaxGradient<T>, kTileQueries> softmax_;
};

template <class T>
void run_by_heads(const Tiling& tiling, const BackwardTensors<T>& tensors,
                  const std::vector<MaskGradient::Task>& tasks) {
  tiling.share(static_cast<int64_t>(tasks.size()), [&](int64_t begin, int64_t end) {
    AttentionBackward<T> backward(tiling, tensors, Keep::kAllTiles, Keep::kAllTiles);
    for (int64_t task = begin; task < end; ++task) {
      for (const int64_t head : tasks[task].heads) backward.run_head(head, tasks[task].sums);
    }
  });
}

/// Each task takes `tiles_together` tiles of keys.
template <class T>
void run_split(const Tiling& tiling, const BackwardTensors<T>& tensors, const std::vector<MaskGradient::Task>& tasks,
               int64_t tiles_together) {
  std::vector<SoftmaxGradient<T>> softmax(tensors.rows);
  const int64_t blocks = tiling.query_blocks();
  const Keep keep_weights = tiling.has_room_for(2 * tiling.most_rows()) ? Keep::kAllTiles : Keep::kOneTile;
  tiling.share(tiling.heads * blocks, [&](int64_t begin, int64_t end) {
    AttentionBackward<T> backward(tiling, tensors, Keep::kOneTile, keep_weights);
    for (int64_t task = begin; task < end; ++task) {
      const Tile block = tiling.block(task / blocks, from_both_ends(task % blocks, blocks));
      if (block.queries > 0) backward.run_queries(block, &softmax[tiling.first_row(block)], [](const Tile&) {});
    }
  });
  const int64_t parts = tiling.key_blocks() / tiles_together, keys = tiles_together * kTileKeys;
  tiling.share(static_cast<int64_t>(tasks.size()) * parts, [&](int64_t begin, int64_t end) {
    AttentionBackward<T> backward(tiling, tensors, Keep::kOneTile, Keep::kOneTile);
    for (int64_t number = begin; number < end; ++number) {
      const MaskGradient::Task& task = tasks[number / parts];
      const int64_t start = from_both_ends(number % parts, parts) * keys;
      for (const int64_t head : task.heads) {
        const Extent extent = tiling.keys_of(head);
        const int64_t last = std::min(extent.begin + start + keys, extent.end);
        for (int64_t first_key = extent.begin + start; first_key < last; first_key += kTileKeys) {
          backward.run_keys(head, first_key, softmax.data(), task.sums);
        }
      }
    }
  });
}

/// The split way takes seven matmuls for five, and converts its operands more often.
inline bool splitting_pays(const Tiling& tiling, int64_t tasks) {
  constexpr double kByQueries = 0.65, kByKeys = 0.9;  // of a whole head's time
  const int64_t threads = at::get_num_threads();
  const auto waves = [&](int64_t all, int64_t parts) {
    return static_cast<double>(divide_up(all * parts, threads)) / static_cast<double>(all * parts) *
           static_cast<double>(tiling.heads);
  };
  return kByQueries * waves(tiling.heads, tiling.query_blocks()) + kByKeys * waves(tasks, tiling.key_blocks()) <
         waves(tasks, 1);
}

template <class T>
void run_attention_backward(const ops::attention::BackwardArgs& args, const ops::attention::Gradients& gradients) {
  const Tiling tiling(args);
  const at::Tensor &query = args.query, logsumexp = args.logsumexp.contiguous();
  const at::ScalarType dtype = logsumexp.scalar_type();
  const GroupedGradient grad_key(gradients.key, query, dtype), grad_value(gradients.value, query, dtype);
  const MaskGradient grad_mask(gradients.attn_mask, tiling.shape, tiling.heads, dtype);
  const BackwardTensors<T> tensors{
      tiling.like_query(args.grad),       logsumexp.const_data_ptr<T>(),     logsumexp.numel(),
      tiling.like_query(gradients.query), tiling.like_key(grad_key.parts()), tiling.like_key(grad_value.parts())};
  // Tiles that add to one column of the mask's gradient must take turns, and in one order whatever the threads.
  // Sequences that start at different keys cut the columns differently.
  const bool tiles_share_sums =
      gradients.attn_mask.defined() && (gradients.attn_mask.size(-1) == 1 || args.sequences.keys.starts);
  const bool heads_fit = tiling.has_room_for(2 * (tiling.width + tiling.value_width + tiling.most_rows()) +
                                             round_up(tiling.width, kKeyPadding));
  if (heads_fit && (tiles_share_sums || !splitting_pays(tiling, static_cast<int64_t>(grad_mask.tasks().size())))) {
    run_by_heads(tiling, tensors, grad_mask.tasks());
  } else {
    run_split(tiling, tensors, grad_mask.tasks(), tiles_share_sums ? tiling.key_blocks() : 1);
  }
  grad_key.finish();
  grad_value.finish();
  grad_mask.finish();
}

}  // namespace leanops::cpu::CPU_CAPABILITY
