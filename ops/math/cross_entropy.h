#pragma once

// The loss of one row of logits, and its gradient. V and M are as in activation.h, and T is V's element.

#include <cmath>
#include <limits>

#include "ops/math/activation.h"

namespace leanops::math {

/// exp(x - shift), for a shift that x does not exceed.
template <class M, class V>
LEANOPS_INLINE V exp_below(const V& x, const V& shift) {
  return M::exp2((x - shift) * V(kLog2E));
}

/// From what is stored to the logits: scale * x, or with a soft cap, softcap * tanh(scale * x / softcap). M also needs
/// tanh.
template <class T>
struct LogitTransform {
  template <class V>
  struct Logits {
    V value, slope;
  };

  /// A `softcap` of 0 means none.
  static LogitTransform of(double scale, double softcap) {
    return {static_cast<T>(scale), static_cast<T>(softcap), static_cast<T>(softcap == 0 ? 0 : scale / softcap)};
  }

  template <class M, class V>
  LEANOPS_INLINE Logits<V> at(const V& x) const {
    if (softcap == 0) return {x * V(scale), V(scale)};
    const V bounded = M::tanh(x * V(scale_over_softcap));
    return {bounded * V(softcap), (V(1) - bounded * bounded) * V(scale)};
  }

  T scale, softcap, scale_over_softcap;
};

/// What backward keeps, in 2 * rows + 1 numbers. A row's softmax is exp(logit - largest) * reciprocal: the log-sum-exp
/// alone would lose the sum beside a large offset.
template <class T>
struct SoftmaxStats {
  LEANOPS_INLINE T& largest(int64_t row) const { return data[2 * row]; }
  LEANOPS_INLINE T& reciprocal(int64_t row) const { return data[2 * row + 1]; }
  /// The sum of the rows' losses is divided by this.
  LEANOPS_INLINE T& divisor() const { return data[2 * rows]; }

  T* data;
  int64_t rows;
};

/// What one pass keeps of the logits so far: Milakov and Gimelshein, "Online normalizer calculation for softmax"
/// (2018).
template <class T>
struct RowSummary {
  /// Finite from the start, so that logits of -inf give zeros and not NaN.
  T largest = std::numeric_limits<T>::lowest();
  T exponentials = 0;  // the sum of exp(logit - largest)
  T total = 0;         // of the logits, if the labels are smoothed

  /// `top` is `largest` or more.
  LEANOPS_INLINE void raise_to(T top) {
    exponentials *= std::exp(largest - top);
    largest = top;
  }

  template <class Stored>
  LEANOPS_INLINE void save(const SoftmaxStats<Stored>& softmax_stats, int64_t row) const {
    softmax_stats.largest(row) = static_cast<Stored>(largest);
    softmax_stats.reciprocal(row) = static_cast<Stored>(1 / exponentials);
  }

  /// `picked` is the target's logit. Differences come first, so that a large offset of the row costs no precision.
  LEANOPS_INLINE T loss(T picked, int64_t classes, T smoothing) const {
    T margin = largest - picked;
    if (smoothing != 0) margin = (1 - smoothing) * margin + smoothing * (largest - total / static_cast<T>(classes));
    return margin + std::log(exponentials);
  }
};

/// The gradient is the softmax less the label, times the upstream gradient.
template <class T>
struct RowGradient {
  LEANOPS_INLINE RowGradient(const SoftmaxStats<const T>& softmax_stats, int64_t row, T grad, int64_t classes,
                             T smoothing)
      : largest(softmax_stats.largest(row)),
        reciprocal(softmax_stats.reciprocal(row)),
        upstream(grad / softmax_stats.divisor()),
        other_label(smoothing / static_cast<T>(classes)),
        target_label(other_label + (1 - smoothing)) {}

  template <class M, class V>
  LEANOPS_INLINE V of(const V& logits, const V& labels) const {
    return (exp_below<M>(logits, V(largest)) * V(reciprocal) - labels) * V(upstream);
  }

  T largest, reciprocal, upstream, other_label, target_label;
};

}  // namespace leanops::math
