#pragma once

// Activations and their gradients for any number of lanes. V is a vector of float or double with + - *, a broadcasting
// constructor and `value_type`. M supplies abs, fma, exp, exp2, erfc, divide and if_positive on it, and
// kBFloat16Output; if_positive(z, a, b) is b where z <= 0, else a, so NaN counts as positive and passes through ReLU,
// as in torch.

#include <cstdint>
#include <type_traits>

#include "ops/math/inline.h"

namespace leanops::math {

enum class Activation : uint8_t { kNone, kRelu, kGelu, kGeluTanh, kSilu };

constexpr double kSqrtHalf = 0.70710678118654752;
constexpr double kNormalPeak = 0.39894228040143268;  // 1 / sqrt(2 pi)
constexpr double kLog2E = 1.4426950408889634;

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel in the tail. Here 2u = z (kTanhLinear + kTanhCubic z^2).
constexpr double kTanhLinear = 4 * kNormalPeak;
constexpr double kTanhCubic = 0.044715 * kTanhLinear;

/// The polynomial in `a` with these coefficients, highest first.
template <class M, class V, class... Coefficients>
LEANOPS_INLINE V horner(const V& a, V sum, Coefficients... coefficients) {
  ((sum = M::fma(a, sum, V(coefficients))), ...);
  return sum;
}

/// The standard normal distribution function. `kForBFloat16` takes a shorter fit, within 2e-5 of the cdf's own size
/// down to z = -6.4, which still rounds GELU correctly at every bfloat16 number.
template <class M, bool kForBFloat16 = false, class V>
LEANOPS_INLINE V normal_cdf(const V& z) {
  if constexpr (std::is_same_v<typename V::value_type, double>) {
    return V(0.5) * M::erfc(z * V(-kSqrtHalf));
  } else {
    // A weighted minimax fit of log2(cdf(-a)) on [0, 9], within 4e-9 of the cdf. Unlike 1 + erf it does not cancel in
    // the tail, and its leading coefficient is negative, so it goes on to zero with no clamp.
    const V a = M::abs(z);
    const V fit = kForBFloat16 ? horner<M>(a, V(-1.73550216e-06F), 5.96213373e-05F, -9.15256256e-04F, 8.44994314e-03F,
                                           -5.38468928e-02F, -4.58573065e-01F, -1.15120729F)
                               : horner<M>(a, V(-4.17028332e-08F), 1.14082184e-06F, -1.34243965e-05F, 8.75352634e-05F,
                                           -3.07599461e-04F, 3.95204333e-05F, 6.91731879e-03F, -5.24313934e-02F,
                                           -4.59221542e-01F, -1.15110433F);
    const V tail = M::exp2(M::fma(a, fit, V(-1)));
    return M::if_positive(z, V(1) - tail, tail);
  }
}

template <class M, class V>
LEANOPS_INLINE V times_sigmoid(const V& z, const V& u) {
  return M::divide(z, V(1) + M::exp(V(0) - u));
}

/// The slope of z * sigmoid(u), given z * du/dz. Working from exp(-|u|) avoids both overflow and 1 - sigmoid.
template <class M, class V>
LEANOPS_INLINE V times_sigmoid_slope(const V& u, const V& z_du) {
  const V decay = M::exp(V(0) - M::abs(u));
  const V larger = M::divide(V(1), V(1) + decay), smaller = decay * larger;
  return M::fma(z_du, smaller * larger, M::if_positive(u, larger, smaller));
}

template <class M, class V>
LEANOPS_INLINE V activate(Activation activation, const V& z) {
  switch (activation) {
    case Activation::kRelu:
      return M::if_positive(z, z, V(0));
    case Activation::kGelu:
      return z * normal_cdf<M, M::kBFloat16Output>(z);
    case Activation::kGeluTanh:
      return times_sigmoid<M>(z, z * M::fma(z * z, V(kTanhCubic), V(kTanhLinear)));
    case Activation::kSilu:
      return times_sigmoid<M>(z, z);
    default:
      return z;
  }
}

/// grad times the activation's slope at z.
template <class M, class V>
LEANOPS_INLINE V activation_gradient(Activation activation, const V& z, const V& grad) {
  switch (activation) {
    case Activation::kRelu:
      return M::if_positive(z, grad, V(0));
    case Activation::kGelu:
      return grad * M::fma(z * V(kNormalPeak), M::exp2(z * z * V(-kLog2E / 2)), normal_cdf<M>(z));
    case Activation::kGeluTanh:
      return grad * times_sigmoid_slope<M>(z * M::fma(z * z, V(kTanhCubic), V(kTanhLinear)),
                                           z * M::fma(z * z, V(3 * kTanhCubic), V(kTanhLinear)));
    case Activation::kSilu:
      return grad * times_sigmoid_slope<M>(z, z);
    default:
      return grad;
  }
}

}  // namespace leanops::math
