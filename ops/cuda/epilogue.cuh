#pragma once

// One pack of the epilogue behind dropout, bias_add and bias_dropout_add, in either direction. The kernels differ only
// in the order in which they visit packs.

#include "ops/cuda/mask.cuh"

namespace leanops::cuda {

using math::Direction;

/// A kernel that has only the first operand needs far fewer registers, and so keeps more loads in flight.
enum class Inputs : uint8_t { kFirst, kBoth };

inline Inputs inputs_of(const EpilogueArgs& args) {
  return args.second.buffer.data || args.stages.activation != math::Activation::kNone ? Inputs::kBoth : Inputs::kFirst;
}

template <class A, Direction kDirection, Inputs kInputs>
class EpiloguePack {
 public:
  using T = typename A::Compute;

  /// Starts the loads.
  LEANOPS_INLINE void load(const EpilogueArgs& args, int64_t flat, int count) {
    first_ = load_operand<A>(args.first, flat, count);
    if (kInputs == Inputs::kBoth && args.second.buffer.data) second_ = load_operand<A>(args.second, flat, count);
  }

  LEANOPS_INLINE Pack<T> first(const EpilogueArgs& args) const { return A::widen(args.first.buffer, first_); }

  LEANOPS_INLINE Pack<T> evaluate(const EpilogueArgs& args, const Pack<T>& bias, uint32_t kept) const {
    math::Stages stages = args.stages;
    if (kInputs == Inputs::kFirst) stages = {stages.bias, math::Activation::kNone, stages.dropout, false};
    return math::epilogue_toward<kDirection, typename A::Math>(stages, first(args), bias, factors<T>(args.mask, kept),
                                                               A::widen(args.second.buffer, second_));
  }

  static LEANOPS_INLINE Pack<T> bias_at(const EpilogueArgs& args, int64_t flat, int count) {
    return args.stages.bias ? read_operand<A>(args.bias, flat, count) : Pack<T>(0);
  }

  static LEANOPS_INLINE uint32_t kept_at(const EpilogueArgs& args, const math::MaskRule& rule, int64_t flat,
                                         int count) {
    return args.stages.dropout ? pack_bits<A>(args.mask, rule, flat, count) : 0;
  }

 private:
  typename A::Raw first_{}, second_{};
};

}  // namespace leanops::cuda
