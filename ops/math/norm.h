#pragma once

// LayerNorm and RMSNorm of one row. RMSNorm is the case whose mean, and whose mean gradient, count as zero.

#include <cmath>

#include "ops/math/inline.h"

namespace leanops::math {

template <class T>
struct Spread {
  T shift;  // the mean, less the first estimate of it
  T rstd;
};

/// Computes the rstd and the mean's correction from the sums of d and d^2, where d is each value less a first estimate
/// of the mean. Two passes keep the variance right when the mean dwarfs the spread, and the sum of d takes out the
/// estimate's rounding error.
template <class T>
LEANOPS_INLINE Spread<T> spread_of(T sum, T sum_of_squares, T width, T inverse_width, T eps) {
  // In a constant row every d is the same few ulps. The refined quotient is then exact, and the variance exactly 0.
  const T rough = sum * inverse_width, shift = std::fma(std::fma(-rough, width, sum), inverse_width, rough);
  const T variance = std::fma(-sum, shift, sum_of_squares) * inverse_width;
  // An infinite mean square would give rstd 0, and so finite outputs that hide the overflow.
  return {shift, 1 / std::sqrt((variance < 0 ? 0 : variance) + eps) + variance * 0};
}

/// `scaled` is grad * weight and `unit` the normalised value; the means are over the row.
template <class V>
LEANOPS_INLINE V norm_gradient(const V& scaled, const V& unit, const V& mean_scaled, const V& mean_scaled_unit,
                               const V& rstd) {
  return (scaled - mean_scaled - unit * mean_scaled_unit) * rstd;
}

}  // namespace leanops::math
