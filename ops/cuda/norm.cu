#include "ops/cuda/team.cuh"
#include "ops/math/norm.h"

#ifndef T_FREGS
#define T_FREGS 80
#endif

namespace leanops::cuda {
namespace {

template <class A, bool kChunked>
__global__ void __maxnreg__(A::kRegular && !kChunked ? T_FREGS : 128)
    norm_kernel(const __grid_constant__ NormForwardArgs args, typename A::Compute inverse_width,
                typename A::Compute eps) {
  using T = typename A::Compute;
  constexpr int kPacks = kHeldPacks<A>;
  const auto read_or = [](T missing, const Buffer& parameter, auto column, int count) {
    return parameter.data ? read<A>(parameter, column, count) : Pack<T>(missing);
  };
  Team<A, kChunked, Barriers::kBlock> team;
  team.for_each_row(args, [&](int64_t row) {
    const int64_t start = row * args.width;
    const Buffer x_row = row_of<A>(args.x, start), residual_row = row_of<A>(args.residual, start),
                 total_row = row_of<A>(args.total, start), normed_row = row_of<A>(args.normed, start);
    const math::Stages stages{true, math::Activation::kNone, true, args.residual.data != nullptr};
    Pack<T> held[kPacks]{};
    T sum[1] = {0};
    team.for_each_chunk([&](auto chunk) {
      typename A::Raw x[kPacks]{}, residual[kPacks]{};
      team.for_each_pack(chunk, [&](int k, auto column, int count) {
        x[k] = A::load(x_row, column, count);
        if (stages.residual) residual[k] = A::load(residual_row, column, count);
      });
      const RowMask<A> mask(args, start);
      team.for_each_pack(chunk, [&](int k, auto column, int count) {
        const Pack<T> factors = mask.factors(args, column, count);
        const auto stored = A::round(
            args.total,
            math::epilogue<typename A::Math>(stages, A::widen(args.x, x[k]), read_or(-0.0, args.bias, column, count),
                                             factors, A::widen(args.residual, residual[k])));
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
    const math::Spread<T> spread = math::spread_of<T>(args.centred ? moments[0] : 0, moments[1], inverse_width, eps);
    if (team.leads()) {
      static_cast<T*>(args.statistics)[row] = spread.rstd;
      if (args.centred) static_cast<T*>(args.statistics)[args.rows + row] = estimate + spread.shift;
    }

    team.for_each_chunk([&](auto chunk) {
      team.for_each_pack(chunk, [&](int k, auto column, int count) {
        const Pack<T> weight = read<A>(args.weight, column, count), bias = read_or(0, args.norm_bias, column, count);
        const Pack<T> deviation = kChunked ? deviation_at(k, column, count) : held[k];
        write<A>(normed_row, column, count, (deviation - Pack<T>(spread.shift)) * Pack<T>(spread.rstd) * weight + bias);
      });
    });
  });
}

}  // namespace

void launch_norm(const NormForwardArgs& args, const Launch& launch) {
  with_access<Scattered<float>>(launch.access, [&](auto access) {
    using A = decltype(access);
    const unsigned threads = team_threads<A>(args), teams = std::max(T_ENV("BT", 128) / threads, 1U);
    const int64_t blocks = std::min<int64_t>(divide_up(args.rows, teams * T_ENV("NROWS", 1)), std::numeric_limits<int32_t>::max());
    const auto kernel = fits_in_registers<A>(args) ? norm_kernel<A, false> : norm_kernel<A, true>;
    kernel<<<blocks, dim3(threads, teams), 0, launch.stream>>>(args, 1.0 / args.width, args.eps);
  });
}

}  // namespace leanops::cuda
