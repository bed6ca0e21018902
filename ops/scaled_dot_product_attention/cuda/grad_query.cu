#include "ops/scaled_dot_product_attention/cuda/sweep.cuh"

namespace leanops::cuda::attention {
namespace {

template <class P>
constexpr Shape kShape =
    P::kPanels == 1 ? Shape::choose({1, P::kBiased ? 3 : 4}, {1, 3}) : Shape::choose({1, 2}, {1, 1});

template <class P>
using QuerySweep = Sweep<P, kShape<P>.groups, Rows::kQueries, 2>;

/// Returns the dot MMA of one row of each matrix. Four threads share the work, and each gets the result.
template <class P>
LEANOPS_INLINE float row_dot(const Matrix& a, const Matrix& b, int row) {
  using A = Vectorized<std::is_same_v<typename P::T, __half> ? Access::kFloat16 : Access::kBFloat16>;
  float sum = 0;
#pragma unroll
  for (int done = 0; done < P::kPanels * kTile; done += 4 * kVecSize) {
    const int column = done + lane() % 4 * kVecSize;
    if (!a.rows.has(row) || column >= a.columns) continue;
    const auto vec_of = [&](const Matrix& matrix) {
      return read<A>({matrix.data, {}}, int64_t{row} * matrix.stride + column, kVecSize);
    };
    sum += vec_of(a).dot(vec_of(b));
  }
  return row_sum(sum);
}

template <class P>
LEANOPS_INLINE void grad_query(const BackwardProblem& problem) {
  using T = typename P::T;
  const QuerySweep<P> sweep(problem);
  if (sweep.is_idle()) return;
  const Head& head = sweep.head();
  const HeadOperands operands(problem, head);
  const Matrix grad = operands.like_output(problem.grad);
  sweep.start_own(0, operands.query());
  sweep.start_own(1, grad);
  const float factor = P::factor(problem);
  float logsumexp[2], mean[2], total[2] = {0, 0};
  Accumulator sums[P::kPanels]{};
  const auto read_terms = [&] {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = sweep.first_row() + own_row(half);
      logsumexp[half] = head.queries.has(query) ? problem.logsumexp[head.query_number(problem, query)] : 0;
      mean[half] = row_dot<P>(grad, operands.like_output(problem.output), query) * problem.dropout.inverse_scale;
      if (logsumexp[half] == INFINITY) mean[half] = 0;  // The output may be NaN.
    }
  };
  const auto add = [&](const Step& step) {
    Accumulator scores, grads;
    start_scores<T, P::kPanels>(scores, address_of(sweep.own(0)), step.first);
    start_scores<T, P::kPanels>(grads, address_of(sweep.own(1)), step.second);
    const auto kept = sweep.kept(step);
    finish_mma(scores, grads);
    sweep.score(scores, head, step);
    const auto gradient = [&](int i) {
      const float weight = P::weight(scores[i], logsumexp[half_of(i)], factor);
      if (P::kBiased) total[half_of(i)] += weight;
      return score_gradient(weight, kept[i] ? weight : 0, grads[i], mean[half_of(i)]);
    };
    Fragment grad_scores;
#pragma unroll
    for (int i = 0; i < kAccumulatorSize; i += 2) grad_scores[i / 2] = rounded_pair<T>(gradient(i), gradient(i + 1));
    sweep.zero_filled(grad_scores, head, step);
    start_adding<T>(sums, grad_scores, step.first);
    finish_mma(sums);
  };
  sweep.run(head, operands.key(), operands.value(), [](int, int) {}, read_terms, add);

  if (sweep.first_row() >= head.queries.end) return;
  QueryTerms& terms = problem.terms[head.query_tile_number(problem, sweep.own_tile())];
  float factors[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    // In a row that a bias fills with -1e9, the logsumexp has no digits left for the sum, so it is taken again.
    const float sum = P::kBiased ? row_sum(total[half]) : 0, correction = sum == 0 ? 1 : __fdividef(1, sum);
    factors[half] = problem.scale * problem.dropout.scale * correction;
    if (lane() % 4 != 0) continue;
    terms.logsumexp[own_row(half)] = logsumexp[half];
    terms.mean[own_row(half)] = mean[half];
    terms.correction[own_row(half)] = __log2f(correction);
  }
  if (!problem.grad_query.data) return;
  store_tile<T>(operands.like_query(problem.grad_query), sweep.first_row(), sums, factors, sweep.own(0));
}

template <class P>
__global__ void __launch_bounds__(kShape<P>.groups* kGroupThreads, kShape<P>.blocks)
    grad_query_kernel(const __grid_constant__ BackwardProblem problem) {
  LEANOPS_FROM_AMPERE(grad_query<P>(problem));
}

}  // namespace

void launch_grad_query(const BackwardProblem& problem, const Launch& launch) {
  with_plan(problem, [&](auto plan) {
    using P = decltype(plan);
    launch_over<grad_query_kernel<P>>(problem.heads(), problem.queries, problem, QuerySweep<P>::layout_for, launch);
  });
}

}  // namespace leanops::cuda::attention
