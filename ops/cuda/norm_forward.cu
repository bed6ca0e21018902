#include "ops/cuda/norm_team.cuh"
#include "ops/math/epilogue.h"
#include "ops/math/norm.h"

namespace leanops::cuda {
namespace {

constexpr unsigned kBlockThreads = 128;  // unless one team has more

/// 80 registers let 768 threads share a multiprocessor.
template <class P>
__global__ void __maxnreg__(P::Stream::kPacked && !P::kChunked ? 80 : 128)
    norm_kernel(const __grid_constant__ NormForwardArgs args, typename P::Compute width,
                typename P::Compute inverse_width, typename P::Compute eps, typename P::Compute addend) {
  using T = typename P::Compute;
  using X = typename P::Edge;
  using A = typename P::Stream;
  constexpr int kPacks = P::kPacks;
  constexpr bool kChunked = P::kChunked;
  const auto read_or = [](T missing, const Buffer& parameter, auto column, int count) {
    return parameter.data ? read<A>(parameter, column, count) : Pack<T>(missing);
  };
  Team<P, Barriers::kBlock> team;
  team.for_each_row(args, [&](int64_t row) {
    const int64_t start = row * args.width;
    const Buffer x_row = row_of<X>(args.x, start), residual_row = row_of<A>(args.residual, start),
                 total_row = row_of<A>(args.total, start), normed_row = row_of<X>(args.normed, start);
    const bool is_lone = P::is_lone(args);
    const math::Stages stages{true, math::Activation::kNone, true, !is_lone && args.residual.data != nullptr};
    Pack<T> held[kPacks]{};
    T sum[1] = {0};
    team.for_each_chunk([&](auto chunk) {
      typename X::Raw x[kPacks]{};
      typename A::Raw residual[kPacks]{};
      team.for_each_pack(chunk, [&](int k, auto column, int count) {
        x[k] = X::load(x_row, column, count);
        if (stages.residual) residual[k] = A::load(residual_row, column, count);
      });
      if (is_lone) {
        return team.for_each_pack(chunk, [&](int k, auto /*column*/, int count) {
          held[k] = X::widen(args.x, x[k]);
          sum[0] += held[k].first(count).sum();
        });
      }
      const auto kept = team.mask(args, start, chunk);
      team.for_each_pack(chunk, [&](int k, auto column, int count) {
        const auto stored = A::round(
            args.total,
            math::epilogue<typename A::Math>(stages, X::widen(args.x, x[k]), read_or(-0.0, args.bias, column, count),
                                             factors<T>(args.mask, kept[k]), A::widen(args.residual, residual[k])));
        A::store(total_row, column, count, stored);
        held[k] = A::widen(args.total, stored);
        sum[0] += held[k].first(count).sum();
      });
    });

    if (args.centred) team.sum(sum);
    const T estimate = args.centred ? sum[0] * inverse_width : 0;
    T moments[2] = {0, 0};
    const auto deviation_at = [&](int k, auto column, int count) {
      return ((kChunked ? read<A>(total_row, column, count) : held[k]) - Pack<T>(estimate)).first(count);
    };
    team.for_each_chunk([&](auto chunk) {
      team.for_each_pack(chunk, [&](int k, auto column, int count) {
        held[k] = deviation_at(k, column, count);
        moments[0] += held[k].sum();
        moments[1] += held[k].dot(held[k]);
      });
    });
    team.sum(moments);
    const math::Spread<T> spread =
        math::spread_of<T>(args.centred ? moments[0] : 0, moments[1], width, inverse_width, eps);
    if (team.leads()) {
      static_cast<T*>(args.statistics)[row] = spread.rstd;
      if (args.centred) static_cast<T*>(args.statistics)[args.rows + row] = estimate + spread.shift;
    }

    team.for_each_chunk([&](auto chunk) {
      team.for_each_pack(chunk, [&](int k, auto column, int count) {
        const auto weight = P::has_weight(args) ? A::load(args.weight, column, count) : typename A::Raw{};
        const Pack<T> scale = P::scale(args, weight, addend), bias = read_or(0, args.norm_bias, column, count);
        const Pack<T> deviation = kChunked ? deviation_at(k, column, count) : held[k];
        const Pack<T> normed = (deviation - Pack<T>(spread.shift)) * Pack<T>(spread.rstd) * scale + bias;
        write<X>(normed_row, column, count, normed);
        if (P::kMayCopy && args.copy.data) write<X>(row_of<X>(args.copy, start), column, count, normed);
      });
    });
  });
}

}  // namespace

void launch_norm(const NormForwardArgs& args, const Launch& launch) {
  const bool float_stream = all_float({args.total, args.weight, args.bias, args.residual, args.norm_bias});
  with_plan(args, launch.access, float_stream, args.width, [&](auto plan) {
    using P = decltype(plan);
    const unsigned threads = team_threads(args, P::kPacks), teams = std::max(kBlockThreads / threads, 1U);
    const int64_t blocks = std::min<int64_t>(divide_up(args.rows, teams), std::numeric_limits<int32_t>::max());
    norm_kernel<P>
        <<<blocks, dim3(threads, teams), 0, launch.stream>>>(args, args.width, 1.0 / args.width, args.eps, args.addend);
  });
}

}  // namespace leanops::cuda
