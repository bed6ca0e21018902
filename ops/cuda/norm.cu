// A team of warps takes a row and holds it in registers between its passes. A row too wide for that goes in chunks,
// which later passes read again from the cache.

#include <algorithm>

#include "ops/cuda/mask.cuh"
#include "ops/cuda/partial_sums.cuh"
#include "ops/math/norm.h"

#ifndef T_NTHREADS
#define T_NTHREADS 1024
#endif
#ifndef T_NPACKS
#define T_NPACKS 2
#endif
#ifndef T_PERSIST
#define T_PERSIST 1
#endif
#ifndef T_PREFETCH
#define T_PREFETCH 1
#endif

namespace leanops::cuda {
namespace {

constexpr int kMostThreads = T_NTHREADS;
constexpr int kPacks = T_NPACKS;   // that a thread holds
constexpr int kTeamBarriers = 15;  // the sixteenth is __syncthreads's

/// A team is one row of the block. Teams wait at barriers of their own, so that one's loads overlap another's maths.
template <class T>
class Team {
 public:
  /// Sums each value over the team. Every thread gets the same bits.
  template <int kValues>
  LEANOPS_INLINE void sum(T (&values)[kValues]) {
#pragma unroll
    for (T& value : values) value = warp_sum(value);
    if (blockDim.x == kWarp) return;
    // Two buffers by turns: a warp may start the next sum while another still reads this one.
    __shared__ T shared[2][2][kMostThreads / kWarp];
    const int warps = blockDim.x / kWarp, lane = threadIdx.x % kWarp, first = threadIdx.y * warps;
    turn_ ^= 1;
#pragma unroll
    for (int v = 0; v < kValues; ++v) {
      if (lane == 0) shared[turn_][v][first + threadIdx.x / kWarp] = values[v];
    }
    asm volatile("bar.sync %0, %1;" ::"r"(threadIdx.y + 1), "r"(blockDim.x) : "memory");
#pragma unroll
    for (int v = 0; v < kValues; ++v) values[v] = warp_sum(lane < warps ? shared[turn_][v][first + lane] : T(0));
  }

 private:
  int turn_ = 0;
};

/// Calls `body(k, column, count)` for each pack that the thread has in the chunk.
template <class A, class Column, class Body>
LEANOPS_INLINE void for_each_pack(Column chunk, int64_t width, const Body& body) {
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    const Column column = chunk + (k * blockDim.x + threadIdx.x) * kPack;
    if (column < static_cast<Column>(width)) body(k, column, pack_length<A>(width - column));
  }
}

/// Calls `body(chunk)` with the first column of each.
template <bool kChunked, class Body>
LEANOPS_INLINE void for_each_chunk(int64_t width, const Body& body) {
  if constexpr (kChunked) {
    for (int64_t chunk = 0; chunk < width; chunk += blockDim.x * kPacks * kPack) body(chunk);
  } else {
    body(0U);
  }
}

template <class A>
LEANOPS_INLINE void prefetch_row(const NormArgs& args, int64_t row, const Buffer& buffer) {
  if (!T_PREFETCH || !buffer.data || row >= args.rows) return;
  for_each_pack<A>(0U, args.width, [&](int, int64_t column, int) { prefetch(buffer, row * args.width + column); });
}

template <class A, bool kChunked>
__global__ void __launch_bounds__(kMostThreads, 1)
    norm_kernel(const __grid_constant__ NormForwardArgs args, typename A::Compute inverse_width,
                typename A::Compute eps) {
  using T = typename A::Compute;
  using Parameters = typename A::Parameters;
  const math::Stages stages{args.bias.data != nullptr, math::Activation::kNone, args.drops,
                            args.residual.data != nullptr};
  const int64_t teams = gridDim.x * blockDim.y;
  Team<T> team;
  for (int64_t row = blockIdx.x * blockDim.y + threadIdx.y; row < args.rows; row += teams) {
    const int64_t start = row * args.width;
    Pack<T> total[kPacks];
    T sum[1] = {0};
    for_each_chunk<kChunked>(args.width, [&](auto chunk) {
      typename A::Raw x[kPacks]{}, residual[kPacks]{};
      for_each_pack<A>(chunk, args.width, [&](int k, auto column, int count) {
        x[k] = A::load(args.x, start + column, count);
        if (stages.residual) residual[k] = A::load(args.residual, start + column, count);
      });
      prefetch_row<A>(args, row + teams, args.x);
      prefetch_row<A>(args, row + teams, args.residual);
      for_each_pack<A>(chunk, args.width, [&](int k, auto column, int count) {
        const uint32_t kept = stages.dropout ? pack_bits<A>(args.mask, rule_of(args.mask), start + column, count) : 0;
        const Pack<T> bias = stages.bias ? read<Parameters>(args.bias, column, count) : Pack<T>(0);
        const auto stored = A::round(args.total, math::epilogue<typename A::Math>(
                                                     stages, A::widen(args.x, x[k]), bias, factors<T>(args.mask, kept),
                                                     A::widen(args.residual, residual[k])));
        A::store(args.total, start + column, count, stored);
        total[k] = A::widen(args.total, stored);
        sum[0] += total[k].sum();
      });
    });
    const auto for_each_total = [&](const auto& body) {
      for_each_chunk<kChunked>(args.width, [&](auto chunk) {
        for_each_pack<A>(chunk, args.width, [&](int k, auto column, int count) {
          body(kChunked ? read<A>(args.total, start + column, count) : total[k], column, count);
        });
      });
    };

    if (args.centred) team.sum(sum);
    const T estimate = args.centred ? sum[0] * inverse_width : 0;
    T moments[2] = {0, 0};
    for_each_total([&](const Pack<T>& values, int64_t, int count) {
      const Pack<T> deviation = (values - Pack<T>(estimate)).first(count);
      moments[0] += deviation.sum();
      moments[1] += (deviation * deviation).sum();
    });
    team.sum(moments);
    const math::Spread<T> spread = math::spread_of<T>(args.centred ? moments[0] : 0, moments[1], inverse_width, eps);
    if (threadIdx.x == 0) {
      static_cast<T*>(args.statistics)[row] = spread.rstd;
      if (args.centred) static_cast<T*>(args.statistics)[args.rows + row] = estimate + spread.shift;
    }

    for_each_total([&](const Pack<T>& values, int64_t column, int count) {
      const Pack<T> unit = (values - Pack<T>(estimate) - Pack<T>(spread.shift)) * Pack<T>(spread.rstd);
      const Pack<T> bias = args.norm_bias.data ? read<Parameters>(args.norm_bias, column, count) : Pack<T>(0);
      write<A>(args.normed, start + column, count, unit * read<Parameters>(args.weight, column, count) + bias);
    });
  }
}

/// Where a block keeps its teams' running sums of the parameter gradients: too many for registers.
template <class T>
struct SumsLayout {
  struct alignas(16) HalfPack {
    T lanes[kPack / 2];
  };

  int slots[3];  // of the bias, norm_weight and norm_bias; -1 if not wanted
  int outputs;
  int64_t packs;
  HalfPack* spill;  // device memory, for rows whose sums don't fit in shared memory
  T* partial;

  /// A team's sums are [outputs][2][packs]: with the halves of a pack apart, a warp's accesses meet no bank twice.
  __host__ __device__ int64_t team_size() const { return outputs * 2 * packs; }
};

template <class A, bool kChunked>
__global__ void __launch_bounds__(kMostThreads, 1)
    norm_backward_kernel(const __grid_constant__ NormBackwardArgs args,
                         const __grid_constant__ SumsLayout<typename A::Compute> layout,
                         typename A::Compute inverse_width) {
  using T = typename A::Compute;
  using HalfPack = typename SumsLayout<T>::HalfPack;
  using Index = std::conditional_t<kChunked, int64_t, int>;
  extern __shared__ uint4 shared_sums[];
  const Index packs = layout.packs, team_size = layout.team_size();
  HalfPack* block_sums =
      kChunked ? layout.spill + blockIdx.x * blockDim.y * team_size : reinterpret_cast<HalfPack*>(shared_sums);
  HalfPack* team_sums = block_sums + threadIdx.y * team_size;
  for (Index i = threadIdx.x; i < team_size; i += blockDim.x) team_sums[i] = {};
  __syncthreads();
  const auto accumulate = [&](int slot, int64_t column, const Pack<T>& values) {
    if (slot < 0) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      HalfPack& sums = team_sums[(slot * 2 + half) * packs + static_cast<Index>(column) / kPack];
      HalfPack updated = sums;
#pragma unroll
      for (int j = 0; j < kPack / 2; ++j) updated.lanes[j] += values[half * kPack / 2 + j];
      sums = updated;
    }
  };

  const int64_t teams = gridDim.x * blockDim.y;
  Team<T> team;
  for (int64_t row = blockIdx.x * blockDim.y + threadIdx.y; row < args.rows; row += teams) {
    const int64_t start = row * args.width;
    const T* statistics = static_cast<const T*>(args.statistics);
    const Pack<T> rstd(statistics[row]), mean(args.centred ? statistics[args.rows + row] : 0);
    typename A::Raw grad[kPacks]{}, total[kPacks]{};
    const auto load_chunk = [&](auto chunk) {
      for_each_pack<A>(chunk, args.width, [&](int k, auto column, int count) {
        grad[k] = A::load(args.grad_normed, start + column, count);
        total[k] = A::load(args.total, start + column, count);
      });
    };
    const auto unit_at = [&](int k) { return (A::widen(args.total, total[k]) - mean) * rstd; };
    const auto scaled_at = [&](int k, auto column, int count) {
      return A::widen(args.grad_normed, grad[k]) * read<typename A::Parameters>(args.weight, column, count);
    };

    T sums[2] = {0, 0};
    for_each_chunk<kChunked>(args.width, [&](auto chunk) {
      load_chunk(chunk);
      prefetch_row<A>(args, row, args.grad_total);
      prefetch_row<A>(args, row + teams, args.grad_normed);
      prefetch_row<A>(args, row + teams, args.total);
      for_each_pack<A>(chunk, args.width, [&](int k, auto column, int count) {
        const Pack<T> upstream = A::widen(args.grad_normed, grad[k]), unit = unit_at(k).first(count);
        const Pack<T> scaled = scaled_at(k, column, count);
        sums[0] += scaled.sum();
        sums[1] += (scaled * unit).sum();
        accumulate(layout.slots[1], column, upstream * unit);
        accumulate(layout.slots[2], column, upstream);
      });
    });
    team.sum(sums);

    const Pack<T> mean_scaled(args.centred ? sums[0] * inverse_width : 0), mean_scaled_unit(sums[1] * inverse_width);
    for_each_chunk<kChunked>(args.width, [&](auto chunk) {
      if (kChunked) load_chunk(chunk);
      for_each_pack<A>(chunk, args.width, [&](int k, auto column, int count) {
        typename A::Raw direct{};
        if (args.grad_total.data) direct = A::load(args.grad_total, start + column, count);
        const uint32_t kept = args.drops ? pack_bits<A>(args.mask, rule_of(args.mask), start + column, count) : 0;
        Pack<T> values =
            math::norm_gradient(scaled_at(k, column, count), unit_at(k), mean_scaled, mean_scaled_unit, rstd) +
            A::widen(args.grad_total, direct);
        if (args.grad_residual.data) write<A>(args.grad_residual, start + column, count, values);
        if (args.drops) values = values * factors<T>(args.mask, kept);
        if (args.grad_x.data) write<A>(args.grad_x, start + column, count, values);
        accumulate(layout.slots[0], column, values);
      });
    });
  }

  __syncthreads();
  for (int slot = 0; slot < layout.outputs; ++slot) {
    for (Index column = threadIdx.y * blockDim.x + threadIdx.x; column < args.width;
         column += blockDim.x * blockDim.y) {
      const HalfPack* sums = block_sums + (slot * 2 + column / (kPack / 2) % 2) * packs + column / kPack;
      T sum = 0;
      for (int t = 0; t < blockDim.y; ++t) sum += sums[t * team_size].lanes[column % (kPack / 2)];
      layout.partial[(blockIdx.x * int64_t{layout.outputs} + slot) * args.width + column] = sum;
    }
  }
}

/// x is a team's threads, and y the teams in a block.
dim3 block_for(const NormArgs& args) {
  const int threads = std::min<int64_t>(divide_up(args.width, kWarp * kPacks * kPack) * kWarp, kMostThreads);
  const int teams = threads == kWarp ? kMostThreads / kWarp : std::min(kMostThreads / threads, kTeamBarriers);
  return {static_cast<unsigned>(threads), static_cast<unsigned>(teams)};
}

bool fits_in_registers(const NormArgs& args) {
  return args.width <= kMostThreads * kPacks * kPack;
}

}  // namespace

void launch_norm(const NormForwardArgs& args, const Launch& launch) {
  dim3 block = block_for(args);
  int64_t blocks = std::min<int64_t>(divide_up(args.rows, block.y), launch.device.multiProcessorCount);
  if (!T_ENV("PERSIST", 1)) {
    block.y = std::max(1U, T_ENV("BT", 128) / block.x);
    blocks = divide_up(args.rows, block.y);
  }
  with_access<Scattered<float>>(launch.access, [&](auto access) {
    using A = decltype(access);
    const auto kernel = fits_in_registers(args) ? norm_kernel<A, false> : norm_kernel<A, true>;
    kernel<<<blocks, block, 0, launch.stream>>>(args, 1.0 / args.width, args.eps);
  });
}

void launch_norm_backward(const NormBackwardArgs& args, const Launch& launch) {
  with_access<Scattered<float>>(launch.access, [&](auto access) {
    using A = decltype(access);
    using T = typename A::Compute;
    using HalfPack = typename SumsLayout<T>::HalfPack;
    SumsLayout<T> layout{{}, 0, divide_up(args.width, kPack), nullptr, nullptr};
    PartialSums partial{nullptr, 0, args.width, 1, 0, {}};
    for (int s = 0; s < 3; ++s) {
      layout.slots[s] = args.sums[s].data ? layout.outputs++ : -1;
      if (args.sums[s].data) partial.sums[partial.outputs++] = args.sums[s];
    }

    constexpr size_t kStaticShared = 2048;
    const size_t team_bytes = layout.team_size() * sizeof(HalfPack),
                 room = launch.device.sharedMemPerBlockOptin - kStaticShared;
    const bool chunked = !fits_in_registers(args) || team_bytes > room;
    dim3 block = block_for(args);
    if (!chunked && team_bytes > 0) block.y = std::min<size_t>(block.y, room / team_bytes);
    partial.count = std::min<int64_t>(divide_up(args.rows, block.y), launch.device.multiProcessorCount);
    partial.data = layout.partial =
        static_cast<T*>(launch.scratch(partial.count * layout.outputs * args.width * sizeof(T)));

    if (chunked) {
      layout.spill = static_cast<HalfPack*>(launch.scratch(partial.count * block.y * team_bytes));
      norm_backward_kernel<A, true><<<partial.count, block, 0, launch.stream>>>(args, layout, 1.0 / args.width);
    } else {
      const auto kernel = norm_backward_kernel<A, false>;
      // A failure stays in cudaGetLastError, which the caller reads.
      if (cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, room) != cudaSuccess) return;
      kernel<<<partial.count, block, block.y * team_bytes, launch.stream>>>(args, layout, 1.0 / args.width);
    }
    if (partial.outputs > 0) launch_finish(partial, launch);
  });
}

}  // namespace leanops::cuda
