#include "ops/cuda/overlap.cuh"
#include "ops/math/epilogue.h"
#include "ops/math/norm.h"
#include "ops/norm/cuda/thread_group.cuh"

namespace leanops::cuda {
namespace {

/// A lone norm has few loads in flight, so each thread group also prefetches the row that lies this far on.
constexpr int64_t kPrefetchBytes = 2 << 20;

/// The fewest that spill nothing on Hopper: more warps keep more loads in flight.
template <class P>
constexpr int kRegisters = !P::Stream::kVectorized || P::kChunked ? 128
                           : P::kLone == Lone::kAlways            ? (P::kVecs == 4 ? 64 : 48)
                           : P::kVecs == 1                        ? 48
                           : P::kVecs == 3                        ? 64
                                                                  : 72;

template <class P>
__global__ void __maxnreg__(kRegisters<P>)
    norm_kernel(const __grid_constant__ NormForwardArgs args, int64_t rows_ahead, typename P::Compute width,
                typename P::Compute inverse_width, typename P::Compute eps, typename P::Compute addend) {
  using T = typename P::Compute;
  using X = typename P::Edge;
  using A = typename P::Stream;
  constexpr int kVecs = P::kVecs;
  constexpr bool kChunked = P::kChunked;
  wait_for_earlier_kernels();
  ThreadGroup<P, Barriers::kBlock> group;
  const int64_t row = group.first_row(), start = row * args.width;
  group.take(args, row);
  const Buffer total_row = row_of<A>(args.total, start);

  Vec<T> row_values[kVecs];  // zeros past the row's end
  const auto hold = [&](auto chunk, const auto& total) {
    group.for_each_place(chunk,
                         [&](int k, int count, bool) { row_values[k] = A::upcast(args.total, total[k]).first(count); });
  };
  const auto hold_stored_total = [&](auto chunk) {
    typename A::Raw total[kVecs]{};
    group.for_each_vec(chunk, [&](int k, auto column, int count) { total[k] = A::load(total_row, column, count); });
    if (P::kLone == Lone::kAlways && row + rows_ahead < args.rows)
      prefetch_row<A>(args.total, row + rows_ahead, args.width);
    hold(chunk, total);
  };
  const auto hold_new_total = [&](auto chunk) {
    const math::Stages stages{true, math::Activation::kNone, true, args.residual.data != nullptr};
    typename X::Raw x[kVecs]{};
    typename A::Raw total[kVecs]{};  // the residual, at first
    group.for_each_vec(chunk, [&](int k, auto column, int count) {
      x[k] = X::load(row_of<X>(args.x, start), column, count);
      if (stages.residual) total[k] = A::load(row_of<A>(args.residual, start), column, count);
    });
    const auto kept = group.mask(args, start, chunk);
    group.for_each_vec(chunk, [&](int k, auto column, int count) {
      const Vec<T> bias = args.bias.data ? read<A>(args.bias, column, count) : Vec<T>(-0.0);
      total[k] = A::round(args.total, math::epilogue<typename A::Math>(stages, X::upcast(args.x, x[k]), bias,
                                                                       factors<T>(args.mask, kept[k]),
                                                                       A::upcast(args.residual, total[k])));
      A::store(total_row, column, count, total[k]);
    });
    hold(chunk, total);
  };
  const auto add_row_values = [&](T& sum) {
#pragma unroll
    for (int k = 0; k < kVecs; ++k) sum += row_values[k].sum();
  };
  const auto subtract = [&](auto chunk, T amount) {
    group.for_each_place(chunk, [&](int k, int count, bool is_in_row) {
      row_values[k] = (row_values[k] - Vec<T>(is_in_row ? amount : 0)).first(count);
    });
  };

  T sum[1] = {0};
  group.for_each_chunk([&](auto chunk) {
    if (P::is_lone(args)) {
      hold_stored_total(chunk);
    } else {
      hold_new_total(chunk);
    }
    if (args.centred) add_row_values(sum[0]);
  });
  if (args.centred) group.sum(sum);
  const T estimate = sum[0] * inverse_width;

  T moments[2] = {0, 0};
  group.for_each_chunk([&](auto chunk) {
    if (kChunked) hold_stored_total(chunk);
    if (args.centred) {
      subtract(chunk, estimate);
      add_row_values(moments[0]);
    }
#pragma unroll
    for (int k = 0; k < kVecs; ++k) moments[1] += row_values[k].dot(row_values[k]);
  });
  group.sum(moments);
  const math::Spread<T> spread = math::spread_of<T>(moments[0], moments[1], width, inverse_width, eps);
  if (group.leads()) {
    static_cast<T*>(args.rstd_mean)[row] = spread.rstd;
    if (args.centred) static_cast<T*>(args.rstd_mean)[args.rows + row] = estimate + spread.shift;
  }

  group.for_each_chunk([&](auto chunk) {
    if (kChunked) {
      hold_stored_total(chunk);
      subtract(chunk, estimate);
    }
    if (args.centred) subtract(chunk, spread.shift);
    group.for_each_vec(chunk, [&](int k, auto column, int count) {
      typename A::Raw weight{}, bias{};
      if (P::has_weight(args)) weight = A::load(args.weight, column, count);
      if (args.norm_bias.data) bias = A::load(args.norm_bias, column, count);
      const Vec<T> normed =
          row_values[k] * Vec<T>(spread.rstd) * P::scale(args, weight, addend) + A::upcast(args.norm_bias, bias);
      write<X>(row_of<X>(args.normed, start), column, count, normed);
      if (P::kMayCopy && args.copy.data) write<X>(row_of<X>(args.copy, start), column, count, normed);
    });
  });
}

}  // namespace

void launch_norm(const NormForwardArgs& args, const Launch& launch) {
  const auto launch_as = [&](auto plan) {
    using P = decltype(plan);
    // A block keeps its registers until its slowest thread group ends, so it is small.
    const unsigned threads = group_threads(args, P::kVecs);
    const unsigned groups = std::max((threads <= kWarp ? 2 : 4) * kWarp / threads, 1U);
    const int64_t row_bytes = args.width * (args.total.dtype == DType::kFloat32 ? 4 : 2);
    launch_overlapped(norm_kernel<P>, divide_up(args.rows, groups), dim3(threads, groups), 0, launch, args,
                      kPrefetchBytes / row_bytes, args.width, 1.0 / args.width, args.eps, args.addend);
  };
  const auto launch_16_bit = [&](auto access, const auto& fits) {
    using A = decltype(access);
    // Many widths are three times a power of two.
    if (fits(3) && group_places(args, 3) < group_places(args, 4)) return with_unchunked_plan<A, A, 3>(args, launch_as);
    with_unchunked_plan<A, A, 4>(args, launch_as);
  };
  const bool float_stream = all_float({args.total, args.weight, args.bias, args.residual, args.norm_bias});
  with_plan(args, launch.access, float_stream, args.width, launch_16_bit, launch_as);
}

}  // namespace leanops::cuda
