#include "ops/scaled_dot_product_attention/cuda/sweep.cuh"

namespace leanops::cuda::attention {
namespace {

template <class P>
constexpr Shape kShape =
    P::kPanels == 1 ? Shape::choose(P::kBiased ? Shape{2, 2} : Shape{1, 4}, {1, 4}) : Shape::choose({2, 2}, {1, 2});

template <class P>
using ForwardSweep = Sweep<P, kShape<P>.groups, Rows::kQueries, 1>;

/// The softmax of a thread's two queries over the keys so far. Each sum covers the thread's own columns.
template <class P>
struct RunningSoftmax {
  /// Converts scores to weights that are not yet normalised, and brings the earlier `sums` to their scale.
  LEANOPS_INLINE void absorb(Accumulator& scores, Accumulator (&sums)[P::kPanels], float factor) {
    float shift[2], shrink[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float earlier = largest[half];
#pragma unroll
      for (int i = 2 * half; i < kAccumulatorSize; i += 4)
        largest[half] = fmaxf(largest[half], fmaxf(scores[i], scores[i + 1]));
      largest[half] = across_row(largest[half], [](float a, float b) { return fmaxf(a, b); });
      shift[half] = largest[half] == kHidden ? 0 : largest[half];
      shrink[half] = P::weight(earlier, shift[half], factor);
      sum[half] *= shrink[half];
    }
#pragma unroll
    for (int i = 0; i < kAccumulatorSize; ++i) {
      scores[i] = P::weight(scores[i], shift[half_of(i)], factor);
      sum[half_of(i)] += scores[i];
#pragma unroll
      for (Accumulator& panel : sums) panel[i] *= shrink[half_of(i)];
    }
  }

  float largest[2] = {kHidden, kHidden}, sum[2] = {0, 0};
};

template <class P>
LEANOPS_INLINE void forward(const Problem& problem) {
  using T = typename P::T;
  const ForwardSweep<P> sweep(problem);
  const Head& head = sweep.head();
  if (!head.has_good_offsets) __trap();  // With an assertion's call in it, ptxas would serialise every wgmma.
  if (sweep.is_idle()) return;
  const HeadOperands operands(problem, head);
  sweep.start_own(0, operands.query());
  const float factor = P::factor(problem);
  Accumulator sums[P::kPanels]{};
  RunningSoftmax<P> softmax;
  const auto absorb = [&](const Step& step) {
    Accumulator scores;
    start_scores<T, P::kPanels>(scores, address_of(sweep.own(0)), step.first);
    finish_mma(scores);
    sweep.score(scores, head, step);
    const auto kept = sweep.kept(step);
    softmax.absorb(scores, sums, factor);
    Fragment weights;
#pragma unroll
    for (int i = 0; i < kAccumulatorSize; i += 2)
      weights[i / 2] = rounded_pair<T>(scores[i], scores[i + 1]) & kept.pair_mask(i);
    start_adding<T>(sums, weights, step.second);
    finish_mma(sums);
  };
  sweep.run(head, operands.key(), operands.value(), [](int, int) {}, [] {}, absorb);

  // A query that sees no key has no weights, so its sums are zeros.
  float normalisers[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = row_sum(softmax.sum[half]);
    normalisers[half] = sum == 0 ? problem.blind_output : __fdividef(problem.dropout.scale, sum);
    const int query = sweep.first_row() + own_row(half);
    if (lane() % 4 == 0 && head.queries.has(query)) {
      problem.logsumexp[head.query_number(problem, query)] =
          sum == 0 ? INFINITY : softmax.largest[half] + __fdividef(__log2f(sum), factor);
    }
  }
  store_tile<T>(operands.like_output(problem.output), sweep.first_row(), sums, normalisers, sweep.own(0));
}

template <class P>
__global__ void __launch_bounds__(kShape<P>.groups* kGroupThreads, kShape<P>.blocks)
    forward_kernel(const __grid_constant__ Problem problem) {
  LEANOPS_FROM_AMPERE(forward<P>(problem));
}

}  // namespace

bool kernels_are_built() {
  cudaFuncAttributes built{};
  if (cudaFuncGetAttributes(&built, forward_kernel<Plan<__nv_bfloat16, 1, false, false>>) == cudaSuccess)
    return built.ptxVersion >= 80;
  cudaGetLastError();  // There is no code for this GPU, and torch's attention is the fallback.
  return false;
}

void launch_forward(const Problem& problem, const Launch& launch) {
  with_plan(problem, [&](auto plan) {
    using P = decltype(plan);
    launch_over<forward_kernel<P>>(problem.heads(), problem.queries, problem, ForwardSweep<P>::layout_for, launch);
  });
}

}  // namespace leanops::cuda::attention
