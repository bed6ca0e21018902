#pragma once

// Attention with an online softmax: Dao and others, "FlashAttention" (NeurIPS 2022). A query's logsumexp is the
// logarithm of the sum of the exponentials of its scores.

#include "ops/scaled_dot_product_attention/cpu/tiles.h"

namespace leanops::cpu::CPU_CAPABILITY {

/// The softmax of one query over the keys so far.
template <class T>
class RunningSoftmax {
 public:
  /// Converts scores to kept weights that are not yet normalised. Returns what earlier weights must be multiplied by.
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

  /// A query that sees no key has no weights, and gets `blind` times their sum of zero.
  T normaliser(T blind) const { return sum_ == 0 ? blind : 1 / sum_; }
  T logsumexp() const { return sum_ == 0 ? 0 : largest_ + std::log(sum_); }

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

/// Runs one thread's forward pass.
template <class T>
class AttentionForward {
 public:
  AttentionForward(const Tiling& tiling, Keep keep)
      : tiling_(tiling),
        scorer_(tiling, keep),
        value_(tiling, keep, tiling.value, tiling.value_width),
        weights_(tiling.most_rows(), tiling.most_columns()),
        sums_(tiling.most_rows(), tiling.value_width) {}

  void run(const Heads& output, T* logsumexp, const Tile& block) {
    if (block.queries == 0) return;
    scorer_.start_block(block);
    const Matrix<T> sums = sums_.part(block.rows(), tiling_.value_width);
    sums.zero_from(0);
    std::fill_n(softmax_.begin(), block.queries, RunningSoftmax<T>());
    tiling_.for_each_tile(block, [&](const Tile& tile) {
      const Matrix<T> weights = weights_.part(tile.rows(), tile.columns());
      scorer_.score(weights, tile);
      for (int64_t row = 0; row < tile.queries; ++row) {
        const T correction = softmax_[row].absorb(weights[row], weights.columns, scorer_.kept_in(tile, row));
        scale_row(sums[row], sums.columns, correction);
      }
      multiply(Into::kAdd, sums, weights, value_(tile));
    });
    logsumexp += tiling_.first_row(block);
    const T blind = tiling_.masking.is_decomposed ? std::numeric_limits<T>::quiet_NaN() : 0;
    for (int64_t row = 0; row < block.queries; ++row) {
      scale_row(sums[row], sums.columns, static_cast<T>(softmax_[row].normaliser(blind) * tiling_.dropout.scale));
      logsumexp[row] = softmax_[row].logsumexp();
    }
    output.write(block.head, block.first_query, sums);
  }

 private:
  const Tiling& tiling_;
  Scorer<T> scorer_;
  KeyTiles<T, KeysAs::kRows> value_;
  Scratch<T> weights_, sums_;
  std::array<RunningSoftmax<T>, kTileQueries> softmax_;
};

template <class T>
void run_attention(const at::Tensor& output, const at::Tensor& logsumexp, const ops::attention::Args& attention) {
  const Tiling tiling(attention);
  const Heads output_heads = tiling.like_query(output);
  T* const logsumexp_data = logsumexp.mutable_data_ptr<T>();
  const int64_t blocks = tiling.query_blocks();
  const bool keeps = blocks > 1 && tiling.has_room_for(tiling.width + round_up(tiling.value_width, kKeyPadding));
  tiling.share(tiling.heads * blocks, [&](int64_t begin, int64_t end) {
    AttentionForward<T> forward(tiling, keeps ? Keep::kAllTiles : Keep::kOneTile);
    for (int64_t task = begin; task < end; ++task) {
      forward.run(output_heads, logsumexp_data, tiling.block(task / blocks, from_both_ends(task % blocks, blocks)));
    }
  });
}

}  // namespace leanops::cpu::CPU_CAPABILITY
