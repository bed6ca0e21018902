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

  LEANOPS_INLINE T log_sum_exp() const { return largest + std::log(exponentials); }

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
  LEANOPS_INLINE RowGradient(T log_sum_exp, T upstream, int64_t classes, T smoothing)
      : log_sum_exp(log_sum_exp),
        upstream(upstream),
        other_label(smoothing / static_cast<T>(classes)),
        target_label(other_label + (1 - smoothing)) {}

  template <class M, class V>
  LEANOPS_INLINE V of(const V& logits, const V& labels) const {
    return (exp_below<M>(logits, V(log_sum_exp)) - labels) * V(upstream);
  }

  T log_sum_exp, upstream, other_label, target_label;
};

}  // namespace leanops::math
