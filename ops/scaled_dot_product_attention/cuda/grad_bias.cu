// The gradient of the bias. A block keeps one tile of it, and visits its share of the tiles of weights that the bias
// broadcasts to.

#include "ops/scaled_dot_product_attention/cuda/dropout.cuh"
#include "ops/scaled_dot_product_attention/cuda/mma.cuh"
#include "ops/scaled_dot_product_attention/cuda/plans.cuh"

namespace leanops::cuda::attention {
namespace {

/// The leading dimensions, then the tiles of queries and of keys.
constexpr int kAxes = kLeading + 2;

/// Along each axis, one of the two is 1.
struct Split {
  uint32_t own[kAxes], summed[kAxes];
  uint32_t visits;  // the MMA of `summed`
};

struct Visit {
  /// Adds the coordinates of a row-major position among `sizes`, and returns what is left of the position.
  LEANOPS_INLINE uint32_t add(uint32_t position, const uint32_t (&sizes)[kAxes]) {
#pragma unroll
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      if (sizes[axis] == 1) continue;
      at[axis] += position % sizes[axis];
      position /= sizes[axis];
    }
    return position;
  }

  LEANOPS_INLINE HeadIndex head() const { return {{at[0], at[1], at[2]}}; }
  LEANOPS_INLINE Tile tile() const { return {at[kLeading], at[kLeading + 1]}; }

  int at[kAxes];
};

template <class P>
LEANOPS_INLINE void store_sums(const BiasSums& out, int part, const Visit& own, const Accumulator& sums, float scale) {
  const int64_t matrices = int64_t{out.leading[0]} * out.leading[1] * out.leading[2];
  const int64_t matrix = part * matrices + own.head().number(out.leading);
  const bool in_pairs = out.buffer.dtype != DType::kFloat32 && out.columns % 2 == 0;
#pragma unroll
  for (int i = 0; i < kAccumulatorSize; i += 2) {
    const int row = own.tile().query * kTile + own_row(half_of(i));
    const int column = own.tile().key * kTile + lane() % 4 * 2 + column_of(i);
    if (row >= out.rows || column >= out.columns) continue;
    const int64_t offset = (matrix * out.rows + row) * out.columns + column;
    const auto store_as = [&](auto* elements) {
      elements[offset] = sums[i] * scale;
      if (column + 1 < out.columns) elements[offset + 1] = sums[i + 1] * scale;
    };
    if (in_pairs) {
      static_cast<uint32_t*>(out.buffer.data)[offset / 2] =
          rounded_pair<typename P::T>(sums[i] * scale, sums[i + 1] * scale);
    } else if (out.buffer.dtype == DType::kFloat32) {
      store_as(static_cast<float*>(out.buffer.data));
    } else {
      store_as(static_cast<typename P::T*>(out.buffer.data));
    }
  }
}

template <class P>
LEANOPS_INLINE void grad_bias(const BackwardProblem& problem, const BiasSums& out, const Split& split) {
  using T = typename P::T;
  Visit own{};
  const int part = own.add(blockIdx.x, split.own);
  const uint32_t end = uint64_t{split.visits} * (part + 1) / out.parts;
  const auto operand = [](int which) { return address_of(shared_memory()) + which * P::kTileBytes; };

  // A visit's dropout bits are read after the next visit's loads have started, so they have two stages.
  auto* dropout_bits = reinterpret_cast<DropoutBits*>(shared_memory() + 4 * P::kTileBytes);
  const auto head_of = [&](const Visit& visit) { return Head(problem, visit.head(), P::kPacked); };
  const auto state_of = [&](const Visit& visit) {
    return Line<Rows::kQueries>(problem, head_of(visit), visit.tile().query)[visit.tile().key];
  };

  // Moves on to the next visit that is not hidden, and starts its loads.
  uint32_t number = uint64_t{split.visits} * part / out.parts;
  Visit next;
  const auto start_next = [&](int stage) {
    for (; number < end; ++number) {
      next = own;
      next.add(number, split.summed);
      if (state_of(next) != TileState::kHidden) break;
    }
    if (number >= end) return;
    const Head head = head_of(next);
    const HeadOperands operands(problem, head);
    const Tile tile = next.tile();
    using Source = TileSource<P::kPanels, kGroupThreads>;
    Source(operands.query()).start(operand(0), tile.query * kTile);
    Source(operands.key()).start(operand(1), tile.key * kTile);
    Source(operands.like_output(problem.grad)).start(operand(2), tile.query * kTile);
    Source(operands.value()).start(operand(3), tile.key * kTile);
    DropoutBitsSource<Rows::kQueries>(problem, head, tile.query).start(dropout_bits[stage], tile.key);
  };
  start_next(0);

  Accumulator bias, sums{};
  const Head of_any_sequence(problem, own.head(), /*is_packed=*/false);
  read_bias<T, Rows::kQueries>(problem, of_any_sequence, own.tile(), [&](int i, float value) { bias[i] = value; });
  for (int stage = 0; number < end; stage ^= 1) {
    const Head head = head_of(next);
    const Tile tile = next.tile();
    const bool is_partial = state_of(next) == TileState::kPartial;
    finish_loads();
    Accumulator scores, grads;
    start_scores<T, P::kPanels>(scores, operand(0), operand(1));
    start_scores<T, P::kPanels>(grads, operand(2), operand(3));
    const QueryTerms& terms = problem.terms[head.query_tile_number(problem, tile.query)];
    float logsumexp[2], mean[2], correction[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // The bias may also reach queries outside the range, which must then have no weights.
      const bool is_inside = head.queries.has(tile.query * kTile + own_row(half));
      logsumexp[half] = is_inside ? terms.logsumexp[own_row(half)] : INFINITY;
      mean[half] = terms.mean[own_row(half)];
      correction[half] = is_inside ? terms.correction[own_row(half)] : 0;
    }
    finish_mma(scores, grads);
    __syncthreads();
    ++number;
    start_next(stage ^ 1);

#pragma unroll
    for (int i = 0; i < kAccumulatorSize; ++i) scores[i] = fmaf(scores[i], problem.scale, bias[i]);
    round_biased<T>(scores, problem);
    // The bias gets no gradient where it is hidden, whatever the fill.
    if (is_partial) hide_unseen<Rows::kQueries>(scores, problem, head, tile, /*fills=*/false);
    const Kept<Rows::kQueries> kept(dropout_bits[stage]);
#pragma unroll
    for (int i = 0; i < kAccumulatorSize; ++i) {
      const float weight = P::weight(scores[i], logsumexp[half_of(i)], P::factor(problem), correction[half_of(i)]);
      sums[i] += score_gradient(weight, kept[i] ? weight : 0, grads[i], mean[half_of(i)]);
    }
  }
  store_sums<P>(out, part, own, sums, problem.dropout.scale);
}

template <class P>
__global__ void __launch_bounds__(kGroupThreads, 3)
    grad_bias_kernel(const __grid_constant__ BackwardProblem problem, const __grid_constant__ BiasSums out,
                     const __grid_constant__ Split split) {
  LEANOPS_FROM_AMPERE(grad_bias<P>(problem, out, split));
}

}  // namespace

void launch_grad_bias(const BackwardProblem& problem, const BiasSums& sums, const Launch& launch) {
  const int64_t all[] = {problem.leading[0], problem.leading[1], problem.leading[2], divide_up(problem.queries, kTile),
                         divide_up(problem.keys, kTile)};
  const bool is_summed[] = {sums.leading[0] == 1, sums.leading[1] == 1, sums.leading[2] == 1, sums.sums_rows,
                            sums.sums_columns};
  Split split{{}, {}, 1};
  int64_t blocks = sums.parts;
  for (int axis = 0; axis < kAxes; ++axis) {
    blocks *= split.own[axis] = is_summed[axis] ? 1 : all[axis];
    split.visits *= split.summed[axis] = is_summed[axis] ? all[axis] : 1;
  }
  with_plan(problem, [&](auto plan) {
    using P = decltype(plan);
    if constexpr (P::kBiased) {
      constexpr int kBytes = 4 * P::kTileBytes + 2 * sizeof(DropoutBits);
      if (!allow_shared_memory<grad_bias_kernel<P>>(launch, kBytes)) return;
      grad_bias_kernel<P><<<blocks, kGroupThreads, kBytes, launch.stream>>>(problem, sums, split);
    }
  });
}

}  // namespace leanops::cuda::attention
