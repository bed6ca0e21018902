// The gradients of key and value. A group keeps a tile of keys, and the queries of every head that shares them stream
// past.

#include "ops/scaled_dot_product_attention/cuda/sweep.cuh"

namespace leanops::cuda::attention {
namespace {

template <class P>
constexpr Shape kShape = P::kPanels == 1 ? Shape::choose({1, 3}, {1, 2}) : Shape::choose({1, 2}, {1, 1});

/// The extra bytes are two stages of terms.
template <class P>
using KeySweep = Sweep<P, kShape<P>.groups, Rows::kKeys, 2, 2 * sizeof(QueryTerms)>;

/// Returns the term of the query in element i's column.
LEANOPS_INLINE float term_at(const float (&terms)[kTile], int i) {
  const float2 pair = reinterpret_cast<const float2*>(terms)[column_of(i) / 2 + lane() % 4];
  return i % 2 ? pair.y : pair.x;
}

/// Adds what one head of queries gives. `saw_nan` says whether one of this lane's queries has NaN for weights.
template <class P>
LEANOPS_INLINE void add_head(Accumulator (&grad_key)[P::kPanels], Accumulator (&grad_value)[P::kPanels], bool& saw_nan,
                             const BackwardProblem& problem, const KeySweep<P>& sweep, const Head& head) {
  using T = typename P::T;
  const HeadOperands operands(problem, head);
  const QueryTerms* all_terms = problem.terms + head.query_tile_number(problem, 0);
  auto* staged_terms = reinterpret_cast<QueryTerms*>(sweep.extra());
  const auto start_terms = [&](int tile, int stage) {
    if (threadIdx.x >= sizeof(QueryTerms) / 16) return;
    start_copy(address_of(staged_terms + stage) + threadIdx.x * 16,
               reinterpret_cast<const uint4*>(all_terms + tile) + threadIdx.x, 16);
  };
  const auto add = [&](const Step& step) {
    Accumulator scores, grads;
    start_scores<T, P::kPanels>(scores, address_of(sweep.own(0)), step.first);
    start_scores<T, P::kPanels>(grads, address_of(sweep.own(1)), step.second);
    finish_mma(scores, grads);
    sweep.score(scores, head, step);
    const auto kept = sweep.kept(step);
    const QueryTerms& terms = staged_terms[step.stage];
    const float2 logsumexp = reinterpret_cast<const float2*>(terms.logsumexp)[lane()];
    saw_nan |= isnan(logsumexp.x) || isnan(logsumexp.y);
    Fragment weights, grad_scores;
#pragma unroll
    for (int i = 0; i < kAccumulatorSize; ++i) {
      const float weight = P::weight(scores[i], term_at(terms.logsumexp, i), P::factor(problem),
                                     P::kBiased ? term_at(terms.correction, i) : 0);
      scores[i] = kept[i] ? weight : 0;
      grads[i] = score_gradient(weight, scores[i], grads[i], term_at(terms.mean, i));
      if (i % 2 == 0) continue;
      weights[i / 2] = rounded_pair<T>(scores[i - 1], scores[i]);
      grad_scores[i / 2] = rounded_pair<T>(grads[i - 1], grads[i]);
    }
    sweep.zero_filled(grad_scores, head, step);
    start_adding<T>(grad_value, weights, step.second);
    start_adding<T>(grad_key, grad_scores, step.first);
    finish_mma(grad_value, grad_key);
  };
  sweep.run(head, operands.query(), operands.like_output(problem.grad), start_terms, [] {}, add);
}

template <class P>
LEANOPS_INLINE void grad_keys(const BackwardProblem& problem) {
  const KeySweep<P> sweep(problem);
  if (sweep.is_idle()) return;
  const Head& first = sweep.head();
  const HeadOperands operands(problem, first);
  sweep.start_own(0, operands.key());
  sweep.start_own(1, operands.value());
  Accumulator grad_key[P::kPanels]{}, grad_value[P::kPanels]{};
  bool saw_nan = false;
#pragma unroll 1
  for (int sharer = 0; sharer < problem.heads_per_key; ++sharer) {
    add_head<P>(grad_key, grad_value, saw_nan, problem, sweep, first.with_head(first.at[2] + sharer));
  }
  const auto store = [&](const Matrix& to, const Accumulator(&sums)[P::kPanels], float factor, int spare) {
    store_tile<typename P::T>(to, sweep.first_row(), sums, {factor, factor}, sweep.own(spare));
  };
  if (problem.grad_key.data)
    store(operands.like_key(problem.grad_key), grad_key, problem.scale * problem.dropout.scale, 0);
  // A dropped NaN stays NaN, as in torch. Multiplying every weight by its mask would cost more than this.
  const float value_factor = __any_sync(~0U, saw_nan) ? NAN : problem.dropout.scale;
  if (problem.grad_value.data) store(operands.like_value(problem.grad_value), grad_value, value_factor, 1);
}

template <class P>
__global__ void __launch_bounds__(kShape<P>.groups* kGroupThreads, kShape<P>.blocks)
    grad_keys_kernel(const __grid_constant__ BackwardProblem problem) {
  LEANOPS_FROM_AMPERE(grad_keys<P>(problem));
}

}  // namespace

void launch_grad_keys(const BackwardProblem& problem, const Launch& launch) {
  with_plan(problem, [&](auto plan) {
    using P = decltype(plan);
    launch_over<grad_keys_kernel<P>>(problem.heads() / problem.heads_per_key, problem.keys, problem,
                                     KeySweep<P>::layout_for, launch);
  });
}

}  // namespace leanops::cuda::attention
