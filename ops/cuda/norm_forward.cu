#include "ops/cuda/norm_team.cuh"
#include "ops/cuda/overlap.cuh"
#include "ops/math/epilogue.h"
#include "ops/math/norm.h"

namespace leanops::cuda {
namespace {

/// A lone norm has few loads in flight, so each team also prefetches the row that lies this far on.
constexpr int64_t kPrefetchBytes = 2 << 20;

/// The fewest that spill nothing on Hopper: more warps keep more loads in flight.
template <class P>
constexpr int kRegisters = !P::Stream::kPacked || P::kChunked ? 128
                           : P::kLone == Lone::kAlways        ? (P::kPacks == 4 ? 64 : 48)
                           : P::kPacks == 1                   ? 48
                           : P::kPacks == 3                   ? 64
                                                              : 72;

template <class P>
__global__ void __maxnreg__(kRegisters<P>)
    norm_kernel(const __grid_constant__ NormForwardArgs args, int64_t rows_ahead, typename P::Compute width,
                typename P::Compute inverse_width, typename P::Compute eps, typename P::Compute addend) {
  using T = typename P::Compute;
  using X = typename P::Edge;
  using A = typename P::Stream;
  constexpr int kPacks = P::kPacks;
  constexpr bool kChunked = P::kChunked;
  wait_for_earlier_kernels();
  Team<P, Barriers::kBlock> team;
  const int64_t row = team.first_row(), start = row * args.width;
  team.take(args, row);
  const Buffer total_row = row_of<A>(args.total, start);

  Pack<T> held[kPacks];  // zeros past the row's end
  const auto hold = [&](auto chunk, const auto& total) {
    team.for_each_place(chunk, [&](int k, int count, bool) { held[k] = A::widen(args.total, total[k]).first(count); });
  };
  const auto hold_stored_total = [&](auto chunk) {
    typename A::Raw total[kPacks]{};
    team.for_each_pack(chunk, [&](int k, auto column, int count) { total[k] = A::load(total_row, column, count); });
    if (P::kLone == Lone::kAlways && row + rows_ahead < args.rows)
      prefetch_row<A>(args.total, row + rows_ahead, args.width);
    hold(chunk, total);
  };
  const auto hold_new_total = [&](auto chunk) {
    const math::Stages stages{true, math::Activation::kNone, true, args.residual.data != nullptr};
    typename X::Raw x[kPacks]{};
    typename A::Raw total[kPacks]{};  // the residual, at first
    team.for_each_pack(chunk, [&](int k, auto column, int count) {
      x[k] = X::load(row_of<X>(args.x, start), column, count);
      if (stages.residual) total[k] = A::load(row_of<A>(args.residual, start), column, count);
    });
    const auto kept = team.mask(args, start, chunk);
    team.for_each_pack(chunk, [&](int k, auto column, int count) {
      const Pack<T> bias = args.bias.data ? read<A>(args.bias, column, count) : Pack<T>(-0.0);
      total[k] = A::round(args.total, math::epilogue<typename A::Math>(stages, X::widen(args.x, x[k]), bias,
                                                                       factors<T>(args.mask, kept[k]),
                                                                       A::widen(args.residual, total[k])));
      A::store(total_row, column, count, total[k]);
    });
    hold(chunk, total);
  };
  const auto add_held = [&](T& sum) {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) sum += held[k].sum();
  };
  const auto subtract = [&](auto chunk, T amount) {
    team.for_each_place(chunk, [&](int k, int count, bool is_in_row) {
      held[k] = (held[k] - Pack<T>(is_in_row ? amount : 0)).first(count);
    });
  };

  T sum[1] = {0};
  team.for_each_chunk([&](auto chunk) {
    if (P::is_lone(args)) {
      hold_stored_total(chunk);
    } else {
      hold_new_total(chunk);
    }
    if (args.centred) add_held(sum[0]);
  });
  if (args.centred) team.sum(sum);
  const T estimate = sum[0] * inverse_width;

  T moments[2] = {0, 0};
  team.for_each_chunk([&](auto chunk) {
    if (kChunked) hold_stored_total(chunk);
    if (args.centred) {
      subtract(chunk, estimate);
      add_held(moments[0]);
    }
#pragma unroll
    for (int k = 0; k < kPacks; ++k) moments[1] += held[k].dot(held[k]);
  });
  team.sum(moments);
  const math::Spread<T> spread = math::spread_of<T>(moments[0], moments[1], width, inverse_width, eps);
  if (team.leads()) {
    static_cast<T*>(args.statistics)[row] = spread.rstd;
    if (args.centred) static_cast<T*>(args.statistics)[args.rows + row] = estimate + spread.shift;
  }

  team.for_each_chunk([&](auto chunk) {
    if (kChunked) {
      hold_stored_total(chunk);
      subtract(chunk, estimate);
    }
    if (args.centred) subtract(chunk, spread.shift);
    team.for_each_pack(chunk, [&](int k, auto column, int count) {
      typename A::Raw weight{}, bias{};
      if (P::has_weight(args)) weight = A::load(args.weight, column, count);
      if (args.norm_bias.data) bias = A::load(args.norm_bias, column, count);
      const Pack<T> normed =
          held[k] * Pack<T>(spread.rstd) * P::scale(args, weight, addend) + A::widen(args.norm_bias, bias);
      write<X>(row_of<X>(args.normed, start), column, count, normed);
      if (P::kMayCopy && args.copy.data) write<X>(row_of<X>(args.copy, start), column, count, normed);
    });
  });
}

}  // namespace

void launch_norm(const NormForwardArgs& args, const Launch& launch) {
  const auto launch_as = [&](auto plan) {
    using P = decltype(plan);
    // A block keeps its registers until its slowest team ends, so it is small.
    const unsigned threads = team_threads(args, P::kPacks);
    const unsigned teams = std::max((threads <= kWarp ? 2 : 4) * kWarp / threads, 1U);
    const int64_t row_bytes = args.width * (args.total.dtype == DType::kFloat32 ? 4 : 2);
    launch_overlapped(norm_kernel<P>, divide_up(args.rows, teams), dim3(threads, teams), 0, launch, args,
                      kPrefetchBytes / row_bytes, args.width, 1.0 / args.width, args.eps, args.addend);
  };
  const auto launch_narrow = [&](auto access, const auto& fits) {
    using A = decltype(access);
    // Many widths are three times a power of two.
    if (fits(3) && team_places(args, 3) < team_places(args, 4)) return with_held_plan<A, A, 3>(args, launch_as);
    with_held_plan<A, A, 4>(args, launch_as);
  };
  const bool float_stream = all_float({args.total, args.weight, args.bias, args.residual, args.norm_bias});
  with_plan(args, launch.access, float_stream, args.width, launch_narrow, launch_as);
}

}  // namespace leanops::cuda
