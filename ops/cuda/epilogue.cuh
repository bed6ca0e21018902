#pragma once

// The epilogue behind dropout, bias_add and bias_dropout_add, in either direction. Its kernels differ only in the order
// in which they visit packs.

#include "ops/cuda/mask.cuh"

namespace leanops::cuda {

using math::Activation;
using math::Direction;

/// What a kernel knows of its stages when it is compiled. Knowing more, it needs fewer registers, and so keeps more
/// loads in flight.
enum class Form : uint8_t {
  kPlain,       // no activation or residual, which makes backward the same as forward
  kResidual,    // forward, with a residual and no activation
  kActivation,  // forward, with an activation and no residual
  kForward,     // any stages
  kBackward,    // any stages
};

inline Form form_of(Direction direction, const math::Stages& stages) {
  const bool activated = stages.activation != Activation::kNone;
  if (direction == Direction::kBackward) return activated ? Form::kBackward : Form::kPlain;
  if (stages.residual) return activated ? Form::kForward : Form::kResidual;
  return activated ? Form::kActivation : Form::kPlain;
}

template <class A, Form kForm>
class EpiloguePack {
 public:
  using T = typename A::Compute;

  static constexpr int kInputs = kForm == Form::kPlain || kForm == Form::kActivation ? 1 : 2;

  /// Starts the loads.
  LEANOPS_INLINE void load(const EpilogueArgs& args, int64_t flat, int count) {
    first_ = load_operand<A>(args.first, flat, count);
    if (has_second(args)) second_ = load_operand<A>(args.second, flat, count);
  }

  LEANOPS_INLINE Pack<T> first(const EpilogueArgs& args) const { return A::widen(args.first.buffer, first_); }

  /// A missing bias is -0 and a missing mask is 1, which change no value and cost less than a branch.
  LEANOPS_INLINE Pack<T> evaluate(const EpilogueArgs& args, const Pack<T>& bias, const Pack<T>& factors) const {
    constexpr bool kActivated = kForm != Form::kPlain && kForm != Form::kResidual;
    constexpr Direction kDirection = kForm == Form::kBackward ? Direction::kBackward : Direction::kForward;
    const math::Stages stages{true, kActivated ? args.stages.activation : Activation::kNone, true, has_second(args)};
    return math::epilogue_toward<kDirection, typename A::Math>(stages, first(args), bias, factors,
                                                               A::widen(args.second.buffer, second_));
  }

  static LEANOPS_INLINE Pack<T> bias_at(const EpilogueArgs& args, int64_t flat, int count) {
    return args.stages.bias ? read_operand<T>(args.bias, flat, count) : Pack<T>(-0.0);
  }

  static LEANOPS_INLINE Pack<T> factors_at(const EpilogueArgs& args, int64_t flat,
                                           int count) {
    return args.stages.dropout ? pack_factors<A>(args.mask, flat, count) : Pack<T>(1);
  }

 private:
  static LEANOPS_INLINE bool has_second(const EpilogueArgs& args) {
    return kForm == Form::kForward ? args.stages.residual : kInputs == 2;
  }

  typename A::Raw first_, second_;
};

#ifndef T_ONE
#define T_ONE 4
#endif
#ifndef T_TWO
#define T_TWO 2
#endif
#ifndef T_WIDE_ONE
#define T_WIDE_ONE 2
#endif

/// Packs that a thread loads before it waits for one. 64 bytes a thread keep memory busy.
template <class A, Form kForm>
constexpr int kPacksInFlight = !A::kRegular ? 2 / EpiloguePack<A, kForm>::kInputs : EpiloguePack<A, kForm>::kInputs == 1 ? (A::kNarrow ? T_ONE : T_WIDE_ONE) : (A::kNarrow ? T_TWO : 1);

/// Calls `body(pack, flat, count)` on up to `kPacks` loaded packs, `stride` apart from `start` on, that lie before `end`.
template <class A, Form kForm, int kPacks, class Body>
LEANOPS_INLINE void for_each_loaded(const EpilogueArgs& args, int64_t start, int64_t stride, int64_t end,
                                    const Body& body) {
  EpiloguePack<A, kForm> packs[kPacks]{};
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    const int64_t flat = start + k * stride;
    if (k == 0 || flat < end) packs[k].load(args, flat, pack_length<A>(end - flat));
  }
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    const int64_t flat = start + k * stride;
    if (k > 0 && flat >= end) return;
    body(packs[k], flat, pack_length<A>(end - flat));
  }
}

}  // namespace leanops::cuda
