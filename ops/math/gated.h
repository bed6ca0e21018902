#pragma once

// dropout(activation(gate) * up) and its gradients. `factor` is 1 / (1 - p) where kept and 0 where dropped.

#include "ops/math/activation.h"

namespace leanops::math {

template <class M, class V>
LEANOPS_INLINE V gated(Activation activation, const V& gate, const V& up, const V& factor) {
  return activate<M>(activation, gate) * up * factor;
}

template <class V>
struct GatedGradients {
  V gate, up;
};

template <class M, class V>
LEANOPS_INLINE GatedGradients<V> gated_gradients(Activation activation, const V& gate, const V& up, const V& factor,
                                                 const V& grad) {
  const V kept = grad * factor;
  return Activations::visit(activation, [&](auto formula) LEANOPS_INLINE_LAMBDA {
    return GatedGradients<V>{formula.template gradient<M>(gate, kept * up), formula.template value<M>(gate) * kept};
  });
}

}  // namespace leanops::math
