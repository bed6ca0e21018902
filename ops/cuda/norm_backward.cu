#include "ops/cuda/norm_team.cuh"
#include "ops/cuda/overlap.cuh"
#include "ops/cuda/partial_sums.cuh"
#include "ops/math/norm.h"

namespace leanops::cuda {
namespace {

template <class T>
struct alignas(16) SumPack : Pack<T> {};

/// Each thread keeps running sums of the parameter gradients for its own columns: too many for registers.
struct SumsLayout {
  int slots[3];  // of the bias, norm_weight and norm_bias; -1 if not wanted
  int outputs;
  int64_t packs;         // that a thread has in a row
  int64_t thread_bytes;  // of its [outputs][packs] sums. An odd number of 16, so that a warp meets no bank twice
  char* spill;           // device memory, for sums that don't fit in shared memory
  void* partial;
};

template <class P>
__global__ void __launch_bounds__(kMostThreads, 1)
    norm_backward_kernel(const __grid_constant__ NormBackwardArgs args, const __grid_constant__ SumsLayout layout,
                         typename P::Compute inverse_width, typename P::Compute addend) {
  using T = typename P::Compute;
  using Team = Team<P, Barriers::kTeam>;
  using Column = typename Team::Column;
  using X = typename P::Edge;
  using A = typename P::Stream;
  constexpr int kPacks = P::kPacks;
  constexpr bool kChunked = P::kChunked, kLone = P::kLone == Lone::kAlways;
  // With registers to spare, a thread loads its next row while it works on this one. With too few, the weight and the
  // gradient of total take turns in theirs.
  constexpr bool kOneDtype = A::kPacked && !std::is_same_v<A, Packed<Access::kMixed>>;
  constexpr bool kAhead = kOneDtype && (kLone || kPacks <= (A::kNarrow ? 2 : 1)), kCrowded = kPacks == 4;
  const int threads = blockDim.x * blockDim.y, thread = threadIdx.y * blockDim.x + threadIdx.x;

  extern __shared__ uint4 shared_sums[];
  const Column packs = kChunked ? layout.packs : kPacks, thread_bytes = layout.thread_bytes;
  char* block_sums =
      kChunked ? layout.spill + thread_bytes * threads * blockIdx.x : reinterpret_cast<char*>(shared_sums);
  const auto sums_of = [&](int owner, int slot) {
    return reinterpret_cast<SumPack<T>*>(block_sums + owner * thread_bytes) + slot * packs;
  };
  const auto add_to = [&](int output, Column pack, const Pack<T>& terms) {
    if (layout.slots[output] < 0) return;
    SumPack<T>& sums = sums_of(thread, layout.slots[output])[pack];
    const SumPack<T> before = sums;
    sums = {before + terms};
  };

  // Knowing that the copy has 16 bits saves registers.
  const Buffer grad_copy{args.grad_copy.data,
                         args.grad_copy.dtype == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16};
  const bool has_copy = P::kMayCopy && grad_copy.data;
  typename X::Raw grad[kPacks]{}, copy[kPacks]{};
  typename A::Raw total[kPacks]{}, weight[kPacks]{};
  T next_rstd = 0, next_mean = 0;
  const auto load_weight = [&](Column chunk) {
    for (auto& pack : weight) pack = {};
    Team::for_each_pack(chunk, P::has_weight(args) ? args.width : 0,
                        [&](int k, Column column, int count) { weight[k] = A::load(args.weight, column, count); });
  };
  const auto load_row = [&](int64_t row, Column chunk) {
    const int64_t start = row * args.width;
    // Or else the last row's bits would keep their registers, in case a load is skipped.
    if (!kAhead) {
      for (int k = 0; k < kPacks; ++k) {
        grad[k] = copy[k] = {};
        total[k] = {};
      }
    }
    Team::for_each_pack(chunk, Team::width_of(args, row), [&](int k, Column column, int count) {
      grad[k] = X::load(row_of<X>(args.grad_normed, start), column, count);
      total[k] = A::load(row_of<A>(args.total, start), column, count);
      if (has_copy) copy[k] = X::load(row_of<X>(grad_copy, start), column, count);
    });
  };
  const auto load_statistics = [&](int64_t row) {
    if (row >= args.rows) return;
    next_rstd = static_cast<const T*>(args.statistics)[row];
    if (args.centred) next_mean = static_cast<const T*>(args.statistics)[args.rows + row];
  };
  const auto pack_at = [&](Column chunk, int k) { return kChunked ? chunk / (blockDim.x * kPack) + k : k; };

  wait_for_earlier_kernels();
  for (Column i = 0; i < layout.outputs * packs; ++i) sums_of(thread, 0)[i] = {Pack<T>(0)};
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  if (kAhead) load_row(Team::first_row(), 0);
  load_statistics(Team::first_row());
  if (!kChunked && !kCrowded) load_weight(0);

  Team team;
  for (int64_t top = int64_t{blockIdx.x} * blockDim.y; top < args.rows; top += step) {
    const int64_t row = top + threadIdx.y, start = row * args.width;
    team.take(args, row);
    const Pack<T> rstd(next_rstd), mean(next_mean);
    typename A::Raw direct[kPacks]{};
    const auto load_direct = [&](Column chunk) {
      if (kLone || !args.grad_total.data) return;
      team.for_each_pack(chunk, [&](int k, Column column, int count) {
        direct[k] = A::load(row_of<A>(args.grad_total, start), column, count);
      });
    };
    Pack<T> held[kPacks], unit[kPacks];  // the upstream gradient, and then its product with the weight
    const auto hold = [&](Column chunk) {
      if (kChunked) {
        load_weight(chunk);
        load_row(row, chunk);
      }
      team.for_each_place(chunk, [&](int k, int count, bool) {
        held[k] = X::widen(args.grad_normed, grad[k]);
        if (has_copy) held[k] = held[k] + X::widen(grad_copy, copy[k]);
        unit[k] = ((A::widen(args.total, total[k]) - mean) * rstd).first(count);
      });
    };
    const auto scale = [&](int k) {
      if (kPacks > 2) A::forget(weight[k]);
      held[k] = held[k] * P::scale(args, weight[k], addend);
    };

    if (!kAhead && !kChunked) load_row(row, 0);
    if (kCrowded) load_weight(0);
    if (!kChunked && !kCrowded) load_direct(0);
    if (!kAhead) load_statistics(row + step);
    auto kept = team.mask(args, start, 0);

    T sums[2] = {0, 0};
    team.for_each_chunk([&](Column chunk) {
      hold(chunk);
      if (kAhead) {
        load_row(row + step, 0);
        load_statistics(row + step);
      }
      team.for_each_pack(chunk, [&](int k, Column, int) {
        const Column pack = pack_at(chunk, k);
        add_to(1, pack, held[k] * unit[k]);
        add_to(2, pack, held[k]);
        scale(k);
        sums[0] += held[k].sum();
        sums[1] += held[k].dot(unit[k]);
      });
    });
    if (kCrowded) load_direct(0);
    team.sum(sums);
    // The sums leave little of the L1 cache to loads in flight. Floats have enough on the way without this.
    if (A::kNarrow && !kAhead && row + step < args.rows) {
      prefetch_row<X>(args.grad_normed, row + step, args.width);
      prefetch_row<A>(args.total, row + step, args.width);
      prefetch_row<A>(args.grad_total, row + step, args.width);
    }

    const Pack<T> mean_scaled(args.centred ? sums[0] * inverse_width : 0), mean_scaled_unit(sums[1] * inverse_width);
    team.for_each_chunk([&](Column chunk) {
      if (kChunked) {
        load_direct(chunk);
        hold(chunk);
        if (chunk > 0) kept = team.mask(args, start, chunk);
      }
      team.for_each_pack(chunk, [&](int k, Column column, int count) {
        if (kChunked) scale(k);
        const Pack<T> grad_rows = math::norm_gradient(held[k], unit[k], mean_scaled, mean_scaled_unit, rstd);
        if (kLone) {
          if (args.grad_x.data) write<X>(row_of<X>(args.grad_x, start), column, count, grad_rows);
          return;
        }
        const Pack<T> grad_total = grad_rows + A::widen(args.grad_total, direct[k]);
        const Pack<T> grad_x = grad_total * factors<T>(args.mask, kept[k]);
        if (args.grad_residual.data) write<A>(row_of<A>(args.grad_residual, start), column, count, grad_total);
        if (args.grad_x.data) write<X>(row_of<X>(args.grad_x, start), column, count, grad_x);
        add_to(0, pack_at(chunk, k), grad_x);
      });
    });
  }

  release_finish();
  __syncthreads();
  const Column row_packs = divide_up(args.width, kPack);
  for (Column place = thread; place < layout.outputs * row_packs; place += threads) {
    const int slot = place / row_packs;
    const Column column = place % row_packs * kPack, pack = column / kPack / blockDim.x;
    const int owner = column / kPack % blockDim.x;
    const auto of_team = [&](int t) -> Pack<T> {
      return t < blockDim.y ? sums_of(t * blockDim.x + owner, slot)[pack] : SumPack<T>{};
    };
    Pack<T> sum(0);
    // As trees of four, which round less than one long chain.
    for (int t = 0; t < blockDim.y; t += 4)
      sum = sum + ((of_team(t) + of_team(t + 1)) + (of_team(t + 2) + of_team(t + 3)));
    write<Scattered<T>>({layout.partial, sizeof(T) == 8 ? DType::kFloat64 : DType::kFloat32},
                        (blockIdx.x * int64_t{layout.outputs} + slot) * args.width + column,
                        pack_length<A>(args.width - column), sum);
  }
}

template <class P>
void launch_as(const NormBackwardArgs& args, SumsLayout layout, PartialSums partial, size_t room,
               const Launch& launch) {
  using T = typename P::Compute;
  dim3 block(team_threads(args, P::kPacks));
  layout.packs = divide_up(args.width, block.x * P::kPacks * kPack) * P::kPacks;
  layout.thread_bytes = layout.outputs * layout.packs * sizeof(SumPack<T>) + 16;
  const int64_t threads_with_room = room / layout.thread_bytes / kWarp * kWarp;
  block.y = (P::kChunked ? kMostThreads : std::min<int64_t>(kMostThreads, threads_with_room)) / block.x;
  const size_t block_bytes = layout.thread_bytes * block.x * block.y;
  partial.count = std::min<int64_t>(divide_up(args.rows, block.y), launch.device.multiProcessorCount);
  partial.data = layout.partial = launch.scratch(partial.count * layout.outputs * args.width * sizeof(T));

  constexpr auto kKernel = norm_backward_kernel<P>;
  if (P::kChunked) {
    layout.spill = static_cast<char*>(launch.scratch(partial.count * block_bytes));
  } else if (!allow_shared_memory<kKernel>(launch, room)) {
    return;
  }
  launch_overlapped(kKernel, partial.count, block, P::kChunked ? 0 : block_bytes, launch, args, layout,
                    1.0 / args.width, args.addend);
  if (partial.outputs > 0) launch_finish(partial, launch);
}

}  // namespace

void launch_norm_backward(const NormBackwardArgs& args, const Launch& launch) {
  SumsLayout layout{};
  PartialSums partial{nullptr, 0, args.width, 1, 0, {}};
  for (int s = 0; s < 3; ++s) {
    layout.slots[s] = args.sums[s].data ? layout.outputs++ : -1;
    if (args.sums[s].data) partial.sums[partial.outputs++] = args.sums[s];
  }

  constexpr size_t kStaticShared = 1024;
  const size_t room = launch.device.sharedMemPerBlockOptin - kStaticShared;
  // A column takes its sums, and at most one byte of a thread's padding. A team's last warp may run past the row.
  const int64_t widest = room / (layout.outputs * launch.compute_bytes() + 1) - kWarp * 4 * kPack;
  const bool float_stream = all_float({args.total, args.weight, args.grad_total, args.grad_residual});
  const auto launch_plan = [&](auto plan) { launch_as<decltype(plan)>(args, layout, partial, room, launch); };
  const auto launch_narrow = [&](auto access, const auto& fits) {
    using A = decltype(access);
    // A lone norm goes by the rows that a block gets through. A fused one spreads more work over a third pack.
    const auto teams = [&](int held) { return kMostThreads / team_threads(args, held); };
    const bool prefers_two = args.is_lone ? teams(2) * 3 >= teams(3) * 2 : fits_much_better(args, 2, 3);
    if (fits(2) && prefers_two) return with_held_plan<A, A, 2>(args, launch_plan);
    if (fits(3)) return with_held_plan<A, A, 3>(args, launch_plan);
    launch_plan(Plan<A, A, 4, false>{});
  };
  with_plan(args, launch.access, float_stream, widest, launch_narrow, launch_plan);
}

}  // namespace leanops::cuda
