#pragma once

// Attention with an online softmax: Dao and others, "FlashAttention" (NeurIPS 2022). A query's statistic is the
// logarithm of the sum of the exponentials of its scores.

#include "ops/cpu/attention/tiles.h"

namespace leanops::cpu::CPU_CAPABILITY {

/// The softmax of one query over the keys so far.
template <class T>
class RunningSoftmax {
 public:
  /// Turns scores into kept weights that are not yet normalised. Returns what earlier weights must be multiplied by.
  __attribute__((flatten)) T absorb(T* scores, int64_t count, const uint8_t* kept) {
    const T earlier = largest_;
    largest_ = largest_of(scores, count);
    const Vec<T> shifts(shift()), one(1);
    Vec<T> sums(0);
    for (int64_t i = 0; i < count; i += Vec<T>::size()) {
      const Vec<T> weights = weights_at(scores + i, shifts);
      sums = sums + weights;
      (weights * factor_at(kept + i, one)).store(scores + i);
    }
    const T correction = std::exp(earlier - shift());
    // The approximate exp loses NaN, so a largest score that is NaN or inf puts it back.
    sum_ = sum_ * correction + add_lanes(sums) + shift() * 0;
    return correction;
  }

  /// A query that sees no key has no weights, and so gets zeros.
  T normaliser() const { return sum_ == 0 ? 0 : 1 / sum_; }
  T statistic() const { return sum_ == 0 ? 0 : largest_ + std::log(sum_); }

 private:
  T shift() const { return largest_ == kHidden<T> ? 0 : largest_; }

  T largest_of(const T* scores, int64_t count) const {
    const auto larger = [](const Vec<T>& a, const Vec<T>& b) { return at::vec::maximum(a, b); };
    Vec<T> largest(largest_);
    for (int64_t i = 0; i < count; i += Vec<T>::size()) largest = larger(largest, Vec<T>::loadu(scores + i));
    return at::vec::vec_reduce_all<T>(larger, largest);
  }

  T largest_ = kHidden<T>, sum_ = 0;
};

/// One thread's forward pass.
template <class T>
class AttentionForward {
 public:
  explicit AttentionForward(const Tiling& tiling)
      : tiling_(tiling),
        scorer_(tiling),
        value_(tiling.padded_keys(), tiling.value_width),
        weights_(tiling.most_rows(), tiling.most_columns()),
        sums_(tiling.most_rows(), tiling.value_width) {}

  void run(const Heads& output, T* statistics, const Tile& block) {
    if (block.head != std::exchange(head_, block.head)) {
      scorer_.start_head(head_);
      tiling_.value.read(value_, head_, 0);
    }
    scorer_.start_block(block);
    const Matrix<T> sums = sums_.part(block.rows(), tiling_.value_width);
    sums.zero_from(0);
    std::array<RunningSoftmax<T>, kTileQueries> softmax;
    tiling_.for_each_tile(block, [&](const Tile& tile) {
      const Matrix<T> weights = weights_.part(tile.rows(), tile.columns());
      scorer_.score(weights, tile);
      for (int64_t row = 0; row < tile.queries; ++row) {
        const T correction = softmax[row].absorb(weights[row], weights.columns, scorer_.kept_in(tile, row));
        scale_row(sums[row], sums.columns, correction);
      }
      multiply(Into::kAdd, sums, weights, value_.part(tile.first_key, weights.columns, sums.columns));
    });
    for (int64_t row = 0; row < block.queries; ++row) {
      scale_row(sums[row], sums.columns, static_cast<T>(softmax[row].normaliser() * tiling_.dropout.scale));
      statistics[head_ * tiling_.queries + block.first_query + row] = softmax[row].statistic();
    }
    output.write(head_, block.first_query, sums);
  }

 private:
  const Tiling& tiling_;
  Scorer<T> scorer_;
  Scratch<T> value_, weights_, sums_;
  int64_t head_ = -1;
};

template <class T>
void run_attention(const at::Tensor& output, const at::Tensor& statistics, const Attention& attention) {
  const Tiling tiling(attention);
  const Heads output_heads(output, attention.query);
  T* const statistics_data = statistics.mutable_data_ptr<T>();
  const int64_t blocks = tiling.query_blocks();
  share_out(tiling.heads * blocks, [&](int64_t begin, int64_t end) {
    AttentionForward<T> forward(tiling);
    for (int64_t task = begin; task < end; ++task) {
      // Late causal blocks cost most, so taking blocks from the two ends in turn evens out the threads' shares.
      const int64_t turn = task % blocks, block = turn % 2 == 0 ? turn / 2 : blocks - 1 - turn / 2;
      forward.run(output_heads, statistics_data, tiling.block(task / blocks, block));
    }
  });
}

}  // namespace leanops::cpu::CPU_CAPABILITY
