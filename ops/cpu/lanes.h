#pragma once

// Vectors of the compute type, and how each dtype gets in and out of them.

#include <ATen/OpMathType.h>
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>

#include "ops/math/activation.h"

namespace leanops::cpu::CPU_CAPABILITY {

template <class T>
using Vec = at::vec::Vectorized<T>;

struct VecMath {
  static constexpr bool kBFloat16Output = false;

  template <class V>
  static LEANOPS_INLINE V abs(const V& a) {
    return a.abs();
  }
  template <class V>
  static LEANOPS_INLINE V exp(const V& a) {
    return a.exp();
  }
  static LEANOPS_INLINE Vec<double> exp2(const Vec<double>& a) { return a.exp2(); }
  /// For a <= 0, with no denormal results. at::vec's is a library call, around which every register is spilled.
  static LEANOPS_INLINE Vec<float> exp2(const Vec<float>& a) {
    using V = Vec<float>;
    const V bounded = at::vec::clamp_min(a, V(-127)), whole = bounded.round();
    // A least-squares fit of 2^f on [-0.5, 0.5], within 3e-9.
    const V fraction = math::horner<VecMath>(bounded - whole, V(1.53707586e-04F), 1.33998955e-03F, 9.61837337e-03F,
                                             5.55032892e-02F, 2.40226485e-01F, 6.93147206e-01F, 1.0F);
    // Adding 2^23 leaves the exponent in the low bits.
    return fraction * at::vec::cast<float>(at::vec::cast<int32_t>(whole + V(0x1p23F + 127)) << Vec<int32_t>(23));
  }
  template <class V>
  static LEANOPS_INLINE V erfc(const V& a) {
    return a.erfc();
  }
  template <class V>
  static LEANOPS_INLINE V divide(const V& a, const V& b) {
    return a / b;
  }
  template <class V>
  static LEANOPS_INLINE V fma(const V& a, const V& b, const V& c) {
    return at::vec::fmadd(a, b, c);
  }
  template <class V>
  static LEANOPS_INLINE V if_positive(const V& z, const V& a, const V& b) {
    return V::blendv(a, b, z <= V(0));
  }
};

/// Loops take two vectors a step, as that many floats fill one vector of a 16-bit dtype.
template <class T>
constexpr int64_t kStep = 2 * Vec<at::opmath_type<T>>::size();

template <class T>
LEANOPS_INLINE Vec<at::opmath_type<T>> load_vector(const T* from) {
  if constexpr (sizeof(T) == 2) {
    Vec<float> values;
    at::vec::load_to_float(from, values);
    return values;
  } else {
    return Vec<T>::loadu(from);
  }
}

template <class T, class V>
LEANOPS_INLINE void store_vectors(T* to, const V& low, const V& high) {
  if constexpr (sizeof(T) == 2) {
    at::vec::convert_from_float<T>(low, high).store(to);
  } else {
    low.store(to);
    high.store(to + V::size());
  }
}

/// Copies `count` elements, `stride` apart, to an unbroken run of another dtype or the same.
template <class To, class From>
void convert(To* to, const From* from, int64_t stride, int64_t count) {
  int64_t i = 0;
  if constexpr (std::is_same_v<at::opmath_type<To>, at::opmath_type<From>>) {
    constexpr int64_t step = kStep<To>;
    for (; stride == 1 && i + step <= count; i += step) {
      if constexpr (std::is_same_v<To, From>) {
        std::memcpy(to + i, from + i, step * sizeof(To));
      } else {
        store_vectors(to + i, load_vector(from + i), load_vector(from + i + step / 2));
      }
    }
  }
  if (stride == 0) {
    std::fill_n(to, count, static_cast<To>(*from));
  } else {
    for (; i < count; ++i) to[i] = static_cast<To>(from[i * stride]);
  }
}

/// Calls `body` with a value of the dtype's C++ type.
template <class Body>
void with_dtype(at::ScalarType dtype, const Body& body) {
  switch (dtype) {
    case at::kFloat:
      return body(float{});
    case at::kDouble:
      return body(double{});
    case at::kHalf:
      return body(at::Half{});
    case at::kBFloat16:
      return body(at::BFloat16{});
    default:
      TORCH_INTERNAL_ASSERT(false, "no kernel takes ", dtype);
  }
}

}  // namespace leanops::cpu::CPU_CAPABILITY
