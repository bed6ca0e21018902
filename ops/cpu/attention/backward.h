#pragma once

// Backward computes the weights and mask again, a block of queries at a time. One thread does a whole head, and what
// several heads add up is added in a fixed order, so no bit depends on the number of threads.

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <map>

#include "ops/cpu/attention/tiles.h"

namespace leanops::cpu::CPU_CAPABILITY {

/// Where the threads of a backward pass read and write, besides the operands.
template <class T>
struct BackwardTensors {
  Heads grad;
  const T* statistics;
  Heads grad_query, grad_key, grad_value;
};

/// The way back through dropout and softmax for one query, in two passes over its keys. The first sums the weights and
/// their gradient. The saved output and statistic imply both sums, but a 16-bit output has lost digits, and so has the
/// statistic of a row that a mask fills with -1e9.
template <class T>
class SoftmaxGradient {
 public:
  SoftmaxGradient() = default;
  // The approximate exp loses NaN, so a statistic that is NaN goes into the sum.
  SoftmaxGradient(T statistic, T dropout_scale)
      : statistic_(statistic), dropout_scale_(dropout_scale), sum_(statistic * 0) {}

  /// Turns scores into weights that are not yet normalised, negated where dropped, and takes `grads` through dropout.
  __attribute__((flatten)) void absorb(T* scores, T* grads, int64_t count, const uint8_t* kept) {
    const Vec<T> statistic(statistic_), scale(dropout_scale_), sign(T{-0.0});
    Vec<T> sums(0), weighted(0);
    for (int64_t i = 0; i < count; i += Vec<T>::size()) {
      const Vec<T> weights = weights_at(scores + i, statistic);
      const Vec<T> grad = Vec<T>::loadu(grads + i) * factor_at(kept + i, scale);
      sums = sums + weights;
      weighted = at::vec::fmadd(weights, grad, weighted);
      (weights ^ sign ^ factor_at(kept + i, sign)).store(scores + i);
      grad.store(grads + i);
    }
    sum_ += add_lanes(sums);
    weighted_ += add_lanes(weighted);
  }

  /// Turns what `absorb` left into the weights after dropout, and the gradient of the scores.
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
  T statistic_ = 0, dropout_scale_ = 0, sum_ = 0, weighted_ = 0;
};

/// One thread's backward pass. The gradients of key and value are kept transposed, so that no tile need be.
template <class T>
class AttentionBackward {
 public:
  AttentionBackward(const Tiling& tiling, const BackwardTensors<T>& tensors)
      : tiling_(tiling),
        tensors_(tensors),
        scorer_(tiling),
        key_rows_(tiling.padded_keys(), std::max(tiling.width, tiling.value_width)),
        value_(tiling, tiling.value_width),
        grad_key_(tiling, tiling.width),
        grad_value_(tiling, tiling.value_width),
        grad_(tiling.most_rows(), tiling.value_width),
        grad_query_(tiling.most_rows(), tiling.width),
        grad_columns_(tiling.value_width, tiling.most_rows()),
        query_columns_(tiling.width, tiling.most_rows()),
        weights_(tiling, tiling.most_rows()),
        grad_weights_(tiling, tiling.most_rows()) {}

  /// Adds to `grad_mask`, if that is defined.
  void run(int64_t head, const Heads& grad_mask) {
    scorer_.start_head(head);
    const Matrix<T> value_rows = key_rows_.part(key_rows_.rows, tiling_.value_width);
    tiling_.value.read(value_rows, head, 0);
    value_.set(value_rows);
    grad_key_.zero();
    grad_value_.zero();
    for (int64_t block = 0; block < tiling_.query_blocks(); ++block) run_block(tiling_.block(head, block), grad_mask);
    write(tensors_.grad_key, head, grad_key_, tiling_.width);
    write(tensors_.grad_value, head, grad_value_, tiling_.value_width);
  }

 private:
  void run_block(const Tile& block, const Heads& grad_mask) {
    const int64_t height = block.rows();
    const Matrix<T> grad = grad_.part(height, grad_.columns), grad_query = grad_query_.part(height, tiling_.width);
    const Matrix<T> grad_columns = grad_columns_.part(grad.columns, height);
    const Matrix<T> query_columns = query_columns_.part(tiling_.width, height);
    transpose(query_columns, scorer_.start_block(block));
    tensors_.grad.read(grad, block.head, block.first_query);
    transpose(grad_columns, grad);
    grad_query.zero_from(0);

    const T* statistics = tensors_.statistics + block.head * tiling_.queries + block.first_query;
    std::array<SoftmaxGradient<T>, kTileQueries> softmax;
    for (int64_t row = 0; row < block.queries; ++row) softmax[row] = {statistics[row], T(tiling_.dropout.scale)};

    tiling_.for_each_tile(block, [&](const Tile& tile) {
      const Matrix<T> scores = rows_of(weights_, tile), grad_kept = rows_of(grad_weights_, tile);
      scorer_.score(scores, tile);
      multiply(Into::kOverwrite, grad_kept, grad, value_.of(tile));
      grad_kept.zero_from(tile.queries);
      for (int64_t row = 0; row < tile.queries; ++row) {
        softmax[row].absorb(scores[row], grad_kept[row], scores.columns, scorer_.kept_in(tile, row));
      }
    });
    tiling_.for_each_tile(block, [&](const Tile& tile) {
      const Matrix<T> kept = rows_of(weights_, tile), grad_scores = rows_of(grad_weights_, tile);
      for (int64_t row = 0; row < tile.queries; ++row) softmax[row].finish(kept[row], grad_scores[row], kept.columns);
      if (tensors_.grad_value.defined()) multiply(Into::kAdd, grad_value_.of(tile), grad_columns, kept);
      if (tensors_.grad_key.defined()) multiply(Into::kAdd, grad_key_.of(tile), query_columns, grad_scores);
      if (tensors_.grad_query.defined()) multiply(Into::kAdd, grad_query, grad_scores, scorer_.key_of(tile));
      if (grad_mask.defined()) add_tile(grad_mask, tile, grad_scores);
    });

    if (!tensors_.grad_query.defined()) return;
    for (int64_t row = 0; row < block.queries; ++row) scale_row(grad_query[row], tiling_.width, T(tiling_.scale));
    tensors_.grad_query.write(block.head, block.first_query, grad_query);
  }

  static Matrix<T> rows_of(const KeyColumns<T>& block, const Tile& tile) {
    return block.of(tile).part(tile.rows(), tile.columns());
  }

  static void add_tile(const Heads& sums, const Tile& tile, const Matrix<T>& addends) {
    const int64_t stride = sums.column_stride(), keys = tile.keys;
    sums.for_each_row<T>(tile.head, tile.first_query, tile.first_key, tile.queries, [&](int64_t row, T* to) {
      const T* __restrict from = addends[row];
      for (int64_t i = 0; i < keys; ++i) to[i * stride] += from[i];
    });
  }

  void write(const Heads& to, int64_t head, const KeyColumns<T>& gradient, int64_t width) const {
    if (!to.defined()) return;
    const Matrix<T> rows = key_rows_.part(key_rows_.rows, width);
    gradient.get(rows);
    to.write(head, 0, rows);
  }

  const Tiling& tiling_;
  const BackwardTensors<T>& tensors_;
  Scorer<T> scorer_;
  Scratch<T> key_rows_;
  KeyColumns<T> value_, grad_key_, grad_value_;
  Scratch<T> grad_, grad_query_, grad_columns_, query_columns_;
  KeyColumns<T> weights_, grad_weights_;
};

/// Overwrites the first part. ATen's sum may choose its order by the number of threads.
inline void sum_in_order(const at::Tensor& total, const at::Tensor& parts, int64_t dim) {
  const at::Tensor first = parts.select(dim, 0);
  for (int64_t part = 1; part < parts.size(dim); ++part) first.add_(parts.select(dim, part));
  total.copy_(first);
}

/// The gradient of key or value. If query heads share its heads, each of them writes a part of its own.
class GroupedGradient {
 public:
  GroupedGradient(const at::Tensor& gradient, const at::Tensor& query, at::ScalarType dtype)
      : gradient_(gradient), parts_(gradient) {
    if (!gradient.defined() || gradient.size(-3) == query.size(-3)) return;
    at::DimVector shape(gradient.sizes());
    shape.end()[-3] = query.size(-3);
    parts_ = at::empty(shape, gradient.options().dtype(dtype));
  }

  const at::Tensor& parts() const { return parts_; }

  void finish() const {
    if (!parts_.is_same(gradient_)) sum_in_order(gradient_, parts_.unflatten(-3, {gradient_.size(-3), -1}), -3);
  }

 private:
  at::Tensor gradient_, parts_;
};

/// The gradient of attn_mask, which decides who does which heads: those that add to one matrix must take turns. A mask
/// of few matrices gets several partial sums, so that there is still work for many threads.
class MaskGradient {
 public:
  struct Task {
    std::vector<int64_t> heads;
    Heads sums;
  };

  MaskGradient(const at::Tensor& gradient, const at::Tensor& query, int64_t heads, at::ScalarType dtype)
      : gradient_(gradient) {
    if (!gradient.defined()) {
      for (int64_t head = 0; head < heads; ++head) tasks_.push_back({{head}, Heads(gradient, query)});
      return;
    }
    const int64_t matrices = gradient.numel() / (gradient.size(-2) * gradient.size(-1));
    const int64_t parts = std::clamp<int64_t>(kEnoughTasks / matrices, 1, heads / matrices);
    at::DimVector shape(gradient.sizes());
    shape.insert(shape.begin(), parts);
    parts_ = at::zeros(shape, gradient.options().dtype(dtype));
    const Heads first_part(parts_[0], query);
    std::map<int64_t, std::vector<int64_t>> heads_at;
    for (int64_t head = 0; head < heads; ++head) heads_at[first_part.offset_of(head)].push_back(head);
    for (const auto& [offset, sharers] : heads_at) {
      for (int64_t part = 0; part < parts; ++part) {
        const auto start_of = [&, &all = sharers](int64_t number) {
          return all.begin() + heads / matrices * number / parts;
        };
        tasks_.push_back({{start_of(part), start_of(part + 1)}, Heads(parts_[part], query)});
      }
    }
  }

  const std::vector<Task>& tasks() const { return tasks_; }

  void finish() const {
    if (gradient_.defined()) sum_in_order(gradient_, parts_, 0);
  }

 private:
  static constexpr int64_t kEnoughTasks = 16;

  at::Tensor gradient_, parts_;
  std::vector<Task> tasks_;
};

template <class T>
void run_attention_backward(const AttentionGradients& gradients, const at::Tensor& grad, const at::Tensor& statistics,
                            const Attention& attention) {
  const Tiling tiling(attention);
  const at::Tensor& query = attention.query;
  const at::ScalarType dtype = statistics.scalar_type();
  const GroupedGradient grad_key(gradients.key, query, dtype), grad_value(gradients.value, query, dtype);
  const MaskGradient grad_mask(gradients.attn_mask, query, tiling.heads, dtype);
  const BackwardTensors<T> tensors{{grad, query},
                                   statistics.const_data_ptr<T>(),
                                   {gradients.query, query},
                                   {grad_key.parts(), query},
                                   {grad_value.parts(), query}};
  share_out(static_cast<int64_t>(grad_mask.tasks().size()), [&](int64_t begin, int64_t end) {
    AttentionBackward<T> backward(tiling, tensors);
    for (int64_t number = begin; number < end; ++number) {
      const MaskGradient::Task& task = grad_mask.tasks()[number];
      for (const int64_t head : task.heads) backward.run(head, task.sums);
    }
  });
  grad_key.finish();
  grad_value.finish();
  grad_mask.finish();
}

}  // namespace leanops::cpu::CPU_CAPABILITY
