#pragma once

// Rotary position embedding: Su and others, "RoFormer" (2021). Each channel has a cosine and a sine of its own.

#include "ops/math/inline.h"

namespace leanops::math {

/// The two channels of some pairs.
template <class V>
struct Pairs {
  V first, second;
};

/// The sines of the transposed map, which gives the gradient.
template <class V>
LEANOPS_INLINE Pairs<V> transposed_sines(const Pairs<V>& sin) {
  return {V(0) - sin.second, V(0) - sin.first};
}

template <class M, class V>
LEANOPS_INLINE Pairs<V> apply_rope(const Pairs<V>& x, const Pairs<V>& cos, const Pairs<V>& sin) {
  return {M::fma(x.first, cos.first, V(0) - x.second * sin.first), M::fma(x.second, cos.second, x.first * sin.second)};
}

}  // namespace leanops::math
