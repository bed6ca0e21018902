#pragma once

// The epilogue behind dropout, bias_add and bias_dropout_add, in either direction. Its kernels differ only in the order
// in which they visit vectors.

#include "ops/cuda/epilogue_launch.h"
#include "ops/cuda/mask.cuh"

namespace leanops::cuda {

using math::Activation;
using math::Direction;

/// What a kernel knows of its stages when it is compiled. Knowing more, it needs fewer registers, and so keeps more
/// loads in flight.
enum class Form : uint8_t {
  kLinear,      // no activation or residual, which makes backward the same as forward
  kResidual,    // forward, with a residual and no activation
  kActivation,  // forward, with an activation and no residual
  kForward,     // any stages
  kBackward,    // any stages
};

inline Form form_of(Direction direction, const math::Stages& stages) {
  const bool activated = stages.activation != Activation::kNone;
  if (direction == Direction::kBackward) return activated ? Form::kBackward : Form::kLinear;
  if (stages.residual) return activated ? Form::kForward : Form::kResidual;
  return activated ? Form::kActivation : Form::kLinear;
}

template <class A, Form kForm>
class EpilogueVec {
 public:
  using T = typename A::Compute;

  static constexpr int kInputs = kForm == Form::kLinear || kForm == Form::kActivation ? 1 : 2;

  /// Starts the loads.
  LEANOPS_INLINE void load(const EpilogueArgs& args, int64_t flat, int count) {
    first_ = load_operand<A>(args.first, flat, count);
    if (has_second(args)) second_ = load_operand<A>(args.second, flat, count);
  }

  LEANOPS_INLINE Vec<T> first(const EpilogueArgs& args) const { return A::upcast(args.first.buffer, first_); }

  /// A missing bias is -0 and a missing mask is 1, which change no value and cost less than a branch.
  LEANOPS_INLINE Vec<T> evaluate(const EpilogueArgs& args, Activation activation, const Vec<T>& bias,
                                 uint32_t kept) const {
    constexpr Direction kDirection = kForm == Form::kBackward ? Direction::kBackward : Direction::kForward;
    return math::epilogue_toward<kDirection, typename A::Math>({true, activation, true, has_second(args)}, first(args),
                                                               bias, factors<T>(args.mask, kept),
                                                               A::upcast(args.second.buffer, second_));
  }

  static LEANOPS_INLINE Vec<T> bias_at(const EpilogueArgs& args, int64_t flat, int count) {
    return args.stages.bias ? read_operand<T>(args.bias, flat, count) : Vec<T>(-0.0);
  }

 private:
  static LEANOPS_INLINE bool has_second(const EpilogueArgs& args) {
    return kForm == Form::kForward ? args.stages.residual : kInputs == 2;
  }

  typename A::Raw first_, second_;
};

/// Vectors that a thread loads before it waits for one. A vector of floats is two loads that share their sectors, so
/// more of those only crowd the L1 cache.
template <class A, Form kForm>
constexpr int kVecsInFlight = A::kRegular && !A::kIs16Bit ? 1 : (A::kIs16Bit ? 4 : 2) / EpilogueVec<A, kForm>::kInputs;

/// A thread's loaded vectors, `stride` apart from `start` on, as far as they lie before `end`.
template <class A, Form kForm>
class Batch {
 public:
  static constexpr int kVecs = kVecsInFlight<A, kForm>;

  LEANOPS_INLINE Batch(const EpilogueArgs& args, int64_t start, int64_t stride, int64_t end)
      : start_(start), stride_(stride), end_(end) {
    visit([&](int k, int64_t flat, int count) { vecs_[k].load(args, flat, count); });
  }

  /// Calls `body(k, flat, count)`.
  template <class Body>
  LEANOPS_INLINE void visit(const Body& body) const {
#pragma unroll
    for (int k = 0; k < kVecs; ++k) {
      const int64_t flat = start_ + k * stride_;
      if (k == 0 || flat < end_) body(k, flat, vec_length<A>(end_ - flat));
    }
  }

  LEANOPS_INLINE const EpilogueVec<A, kForm>& operator[](int k) const { return vecs_[k]; }

  /// Calls `use(values, flat, count)` with each result. `bias_at(flat, count)` gives the bias, and `kept[k]` the mask.
  template <class BiasAt, class Kept, class Use>
  LEANOPS_INLINE void evaluate(const EpilogueArgs& args, const BiasAt& bias_at, const Kept& kept,
                               const Use& use) const {
    with_activation(args.stages.activation, [&](auto activation) {
      visit([&](int k, int64_t flat, int count) {
        use(vecs_[k].evaluate(args, activation, bias_at(flat, count), kept[k]), flat, count);
      });
    });
  }

  /// Choosing once for the batch keeps the instructions that run together in memory too.
  template <class Body>
  static LEANOPS_INLINE void with_activation(Activation activation, const Body& body) {
    if constexpr (kForm == Form::kLinear || kForm == Form::kResidual) {
      body(Activation::kNone);
    } else if constexpr (kVecs == 1 || kForm == Form::kForward) {
      body(activation);
    } else {
      // These forms have an activation, so the first in the list needs no code.
      math::Activations::visit<1>(activation, [&](auto formula) {
        body(std::integral_constant<Activation, math::Activations::position_of(decltype(formula){})>{});
      });
    }
  }

 private:
  int64_t start_, stride_, end_;
  EpilogueVec<A, kForm> vecs_[kVecs]{};
};

/// For a block of eight warps, whose lanes each hold the sums of one vector of a warp tile: adds up the warps, and
/// gives each thread the column of its own number.
template <class T>
LEANOPS_INLINE T column_sum(const Vec<T>& sums) {
  __shared__ Vec<T> warps[kVecSize][kWarp];
  warps[threadIdx.y][threadIdx.x] = sums;
  __syncthreads();
  const int mine = threadIdx.y * kWarp + threadIdx.x;
  return Vec<T>::from([&](int w) { return warps[w][mine / kVecSize][mine % kVecSize]; }).sum();
}

}  // namespace leanops::cuda
