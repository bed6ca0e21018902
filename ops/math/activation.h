#pragma once

// Activations and their gradients for any number of lanes. V is a vector of float or double with + - *, a broadcasting
// constructor and `value_type`. M supplies abs, fma, exp, exp2, erfc, divide and if_positive on it, and
// kBFloat16Output; if_positive(z, a, b) is b where z <= 0, else a, so NaN counts as positive and passes through ReLU,
// as in torch.

#include <cstdint>
#include <string_view>
#include <tuple>
#include <type_traits>

#include "ops/math/inline.h"

namespace leanops::math {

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

template <class V>
struct Sigmoid {
  V value, slope;
};

/// Working from exp(-|u|) avoids both overflow and 1 - sigmoid.
template <class M, class V>
LEANOPS_INLINE Sigmoid<V> sigmoid_of(const V& u) {
  const V decay = M::exp(V(0) - M::abs(u));
  const V larger = M::divide(V(1), V(1) + decay), smaller = decay * larger;
  return {M::if_positive(u, larger, smaller), smaller * larger};
}

// Each activation has its name, its `value`, and its `gradient`: grad times the slope at z.

struct Identity {
  static constexpr std::string_view kName = "none";

  template <class M, class V>
  static LEANOPS_INLINE V value(const V& z) {
    return z;
  }
  template <class M, class V>
  static LEANOPS_INLINE V gradient(const V& /*z*/, const V& grad) {
    return grad;
  }
};

struct Relu {
  static constexpr std::string_view kName = "relu";

  template <class M, class V>
  static LEANOPS_INLINE V value(const V& z) {
    return M::if_positive(z, z, V(0));
  }
  template <class M, class V>
  static LEANOPS_INLINE V gradient(const V& z, const V& grad) {
    return M::if_positive(z, grad, V(0));
  }
};

struct Gelu {
  static constexpr std::string_view kName = "gelu";

  template <class M, class V>
  static LEANOPS_INLINE V value(const V& z) {
    return z * normal_cdf<M, M::kBFloat16Output>(z);
  }
  template <class M, class V>
  static LEANOPS_INLINE V gradient(const V& z, const V& grad) {
    if constexpr (M::kBFloat16Output) {
      return grad * short_slope<M>(z);
    } else {
      return grad * M::fma(z * V(kNormalPeak), M::exp2(z * z * V(-kLog2E / 2)), normal_cdf<M>(z));
    }
  }

 private:
  /// Approximates GELU's slope within 3e-7. At -a the slope is density(a) (cdf(-a) / density(a) - a), and that ratio is
  /// a polynomial in 1 / (1 + 0.2316419 a) (Abramowitz and Stegun, 26.2.17). In b = kUnit a, the density is a multiple
  /// of 2^(-b^2).
  template <class M, class V>
  static LEANOPS_INLINE V short_slope(const V& z) {
    constexpr double kUnit = 0.84932180028801904;      // sqrt(kLog2E / 2)
    constexpr double kLog2Peak = -1.0901312512086083;  // log2(kNormalPeak / kUnit)
    const V minus_b = M::abs(z) * V(-kUnit);
    const V t = M::divide(V(1), M::fma(M::abs(z), V(0.2316419), V(1)));
    const V ratio = horner<M>(t, V(1.330274429 * kUnit), -1.821255978 * kUnit, 1.781477937 * kUnit,
                              -0.356563782 * kUnit, 0.319381530 * kUnit);
    const V tail = M::exp2(M::fma(minus_b, M::abs(minus_b), V(kLog2Peak))) * M::fma(t, ratio, minus_b);
    return M::if_positive(z, V(1) - tail, tail);
  }
};

struct GeluTanh {
  static constexpr std::string_view kName = "gelu_tanh";

  template <class M, class V>
  static LEANOPS_INLINE V value(const V& z) {
    return times_sigmoid<M>(z, z * M::fma(z * z, V(kTanhCubic), V(kTanhLinear)));
  }
  template <class M, class V>
  static LEANOPS_INLINE V gradient(const V& z, const V& grad) {
    const Sigmoid<V> gate = sigmoid_of<M>(z * M::fma(z * z, V(kTanhCubic), V(kTanhLinear)));
    // The slope comes first in each product: it is 0 long before a power of z overflows.
    const V linear = gate.slope * z;
    return grad * M::fma(linear * z, z * V(3 * kTanhCubic), M::fma(linear, V(kTanhLinear), gate.value));
  }
};

struct Silu {
  static constexpr std::string_view kName = "silu";

  template <class M, class V>
  static LEANOPS_INLINE V value(const V& z) {
    return times_sigmoid<M>(z, z);
  }
  template <class M, class V>
  static LEANOPS_INLINE V gradient(const V& z, const V& grad) {
    const Sigmoid<V> gate = sigmoid_of<M>(z);
    return grad * M::fma(z, gate.slope, gate.value);
  }
};

/// A position in `Activations`.
enum class Activation : uint8_t { kNone };

template <class... Formulas>
struct ActivationList {
  static constexpr std::string_view kNames[] = {Formulas::kName...};

  template <class Formula>
  static constexpr LEANOPS_INLINE Activation position_of(Formula /*formula*/) {
    int position = 0;
    static_cast<void>(((std::is_same_v<Formula, Formulas> || (++position, false)) || ...));
    return static_cast<Activation>(position);
  }

  /// Returns `body(formula)`. `activation` must be in the list, and `kFrom` or later.
  template <int kFrom = 0, class Body>
  static LEANOPS_INLINE auto visit(Activation activation, const Body& body) {
    if constexpr (kFrom + 1 < sizeof...(Formulas)) {
      if (static_cast<int>(activation) != kFrom) return visit<kFrom + 1>(activation, body);
    }
    return body(std::tuple_element_t<kFrom, std::tuple<Formulas...>>{});
  }
};

/// The one list: names, checks and every kernel follow from it.
using Activations = ActivationList<Identity, Relu, Gelu, GeluTanh, Silu>;

template <class M, class V>
LEANOPS_INLINE V activate(Activation activation, const V& z) {
  return Activations::visit(activation,
                            [&](auto formula) LEANOPS_INLINE_LAMBDA { return formula.template value<M>(z); });
}

template <class M, class V>
LEANOPS_INLINE V activation_gradient(Activation activation, const V& z, const V& grad) {
  return Activations::visit(activation,
                            [&](auto formula) LEANOPS_INLINE_LAMBDA { return formula.template gradient<M>(z, grad); });
}

}  // namespace leanops::math
