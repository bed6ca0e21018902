#include "ops/cuda/norm_team.cuh"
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

/// Starts a row on its way into the L2 cache, which takes no register. A team has a thread for each of its lines.
template <class A>
LEANOPS_INLINE void prefetch_row(const Buffer& buffer, int64_t row, int64_t width) {
  constexpr int kLineBytes = 128;
  const DType dtype = A::dtype_of(buffer);
  if (!buffer.data || threadIdx.x * kLineBytes >= static_cast<int>(width) * bytes_of(dtype)) return;
  asm volatile(
      "prefetch.global.L2 [%0];" ::"l"(address_of(buffer.data, dtype, row * width) + threadIdx.x * kLineBytes));
}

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
  const int threads = blockDim.x * blockDim.y, thread = threadIdx.y * blockDim.x + threadIdx.x;

  extern __shared__ uint4 shared_sums[];
  const Column packs = kChunked ? layout.packs : kPacks, thread_bytes = layout.thread_bytes;
  char* block_sums =
      kChunked ? layout.spill + thread_bytes * threads * blockIdx.x : reinterpret_cast<char*>(shared_sums);
  const auto sums_of = [&](int owner, int slot) {
    return reinterpret_cast<SumPack<T>*>(block_sums + owner * thread_bytes) + slot * packs;
  };
  for (Column i = 0; i < layout.outputs * packs; ++i) sums_of(thread, 0)[i] = {Pack<T>(0)};
  // Reading a pack's sums before the maths, and writing them after it, hides the wait for them.
  const auto fetch = [&](int output, Column pack) {
    SumPack<T> sums{};
    if (layout.slots[output] >= 0) sums = sums_of(thread, layout.slots[output])[pack];
    return sums;
  };
  const auto keep = [&](int output, Column pack, const Pack<T>& sums) {
    if (layout.slots[output] >= 0) sums_of(thread, layout.slots[output])[pack] = {sums};
  };

  typename A::Raw weight[kPacks]{};
  const auto load_weight = [&](Column chunk) {
    if (!P::has_weight(args)) return;
    Team::for_each_pack(chunk, args.width,
                        [&](int k, Column column, int count) { weight[k] = A::load(args.weight, column, count); });
  };
  if (!kChunked) load_weight(0);

  Team team;
  team.for_each_row(args, [&](int64_t row) {
    const int64_t start = row * args.width;
    const T* statistics = static_cast<const T*>(args.statistics);
    const Pack<T> rstd(statistics[row]), mean(args.centred ? statistics[args.rows + row] : 0);
    typename X::Raw grad[kPacks]{};
    typename A::Raw total[kPacks]{}, direct[kPacks]{};
    const auto load_chunk = [&](Column chunk, bool with_direct) {
      if (kChunked) load_weight(chunk);
      team.for_each_pack(chunk, [&](int k, Column column, int count) {
        grad[k] = X::load(row_of<X>(args.grad_normed, start), column, count);
        total[k] = A::load(row_of<A>(args.total, start), column, count);
        if (!kLone && with_direct && args.grad_total.data)
          direct[k] = A::load(row_of<A>(args.grad_total, start), column, count);
      });
      if (!P::kMayCopy || !args.grad_copy.data) return;
      // grad_normed is then float32, so the sum takes its registers and loses nothing.
      team.for_each_pack(chunk, [&](int k, Column column, int count) {
        const Pack<T> of_copy = read<X>(row_of<X>(args.grad_copy, start), column, count);
        grad[k] = X::round(args.grad_normed, X::widen(args.grad_normed, grad[k]) + of_copy);
      });
    };
    const auto unit_at = [&](int k) { return (A::widen(args.total, total[k]) - mean) * rstd; };
    const auto scaled_at = [&](int k) {
      return X::widen(args.grad_normed, grad[k]) * P::scale(args, weight[k], addend);
    };
    const auto pack_at = [&](Column chunk, int k) { return kChunked ? chunk / (blockDim.x * kPack) + k : k; };

    if (!kChunked) load_chunk(0, true);
    auto kept = team.mask(args, start, 0);

    T sums[2] = {0, 0};
    team.for_each_chunk([&](Column chunk) {
      if (kChunked) load_chunk(chunk, false);
      team.for_each_pack(chunk, [&](int k, Column, int count) {
        A::forget(weight[k]);
        const Column pack = pack_at(chunk, k);
        const Pack<T> weight_sums = fetch(1, pack), bias_sums = fetch(2, pack);
        const Pack<T> upstream = X::widen(args.grad_normed, grad[k]), unit = unit_at(k).first(count);
        const Pack<T> scaled = scaled_at(k);
        sums[0] += scaled.sum();
        sums[1] += scaled.dot(unit);
        keep(1, pack, weight_sums + upstream * unit);
        keep(2, pack, bias_sums + upstream);
      });
    });
    team.sum(sums);
    // The sums leave little of the L1 cache to loads in flight. Floats have enough on the way without this.
    if (const int64_t next = row + int64_t{gridDim.x} * blockDim.y; A::kNarrow && next < args.rows) {
      prefetch_row<X>(args.grad_normed, next, args.width);
      prefetch_row<A>(args.total, next, args.width);
      if (!kLone) prefetch_row<A>(args.grad_total, next, args.width);
    }

    const Pack<T> mean_scaled(args.centred ? sums[0] * inverse_width : 0), mean_scaled_unit(sums[1] * inverse_width);
    team.for_each_chunk([&](Column chunk) {
      if (kChunked) load_chunk(chunk, true);
      if (chunk > 0) kept = team.mask(args, start, chunk);
      team.for_each_pack(chunk, [&](int k, Column column, int count) {
        A::forget(weight[k]);
        X::forget(grad[k]);
        A::forget(total[k]);
        const Pack<T> bias_sums = fetch(0, pack_at(chunk, k));
        const Pack<T> grad_rows = math::norm_gradient(scaled_at(k), unit_at(k), mean_scaled, mean_scaled_unit, rstd);
        if (kLone) {
          if (args.grad_x.data) write<X>(row_of<X>(args.grad_x, start), column, count, grad_rows);
          return;
        }
        const Pack<T> grad_total = grad_rows + A::widen(args.grad_total, direct[k]);
        const Pack<T> grad_x = grad_total * factors<T>(args.mask, kept[k]);
        if (args.grad_residual.data) write<A>(row_of<A>(args.grad_residual, start), column, count, grad_total);
        if (args.grad_x.data) write<X>(row_of<X>(args.grad_x, start), column, count, grad_x);
        keep(0, pack_at(chunk, k), bias_sums + grad_x);
      });
    });
  });

  release_finish();
  __syncthreads();
  for (Column column = thread; column < args.width; column += threads) {
    const Column pack = column / kPack / blockDim.x;
    const int owner = column / kPack - pack * blockDim.x;
    for (int slot = 0; slot < layout.outputs; ++slot) {
      T sum = 0;
      const auto of_team = [&](int t) {
        return t < blockDim.y ? sums_of(t * blockDim.x + owner, slot)[pack].lanes[column % kPack] : T(0);
      };
      // As trees of four, which round less than one long chain.
      for (int t = 0; t < blockDim.y; t += 4) sum += (of_team(t) + of_team(t + 1)) + (of_team(t + 2) + of_team(t + 3));
      static_cast<T*>(layout.partial)[(blockIdx.x * int64_t{layout.outputs} + slot) * args.width + column] = sum;
    }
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
  kKernel<<<partial.count, block, P::kChunked ? 0 : block_bytes, launch.stream>>>(args, layout, 1.0 / args.width,
                                                                                  args.addend);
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
  with_plan(args, launch.access, float_stream, widest,
            [&](auto plan) { launch_as<decltype(plan)>(args, layout, partial, room, launch); });
}

}  // namespace leanops::cuda
