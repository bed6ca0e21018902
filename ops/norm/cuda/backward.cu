#include "ops/cuda/overlap.cuh"
#include "ops/cuda/partial_sums.cuh"
#include "ops/math/norm.h"
#include "ops/norm/cuda/thread_group.cuh"

namespace leanops::cuda {
namespace {

template <class T>
struct alignas(16) SumVec : Vec<T> {};

/// Each thread keeps running sums of the parameter gradients for its own columns: too many for registers.
struct SumsLayout {
  int slots[3];  // of the bias, norm_weight and norm_bias; -1 if not wanted
  int outputs;
  int64_t vecs;          // that a thread has in a row
  int64_t thread_bytes;  // of its [outputs][vectors] sums. An odd number of 16, so that a warp meets no bank twice
  char* spill;           // device memory, for sums that don't fit in shared memory
  void* partial;
};

template <class P>
__global__ void __launch_bounds__(kMostThreads, 1)
    norm_backward_kernel(const __grid_constant__ NormBackwardArgs args, const __grid_constant__ SumsLayout layout,
                         typename P::Compute inverse_width, typename P::Compute addend) {
  using T = typename P::Compute;
  using ThreadGroup = ThreadGroup<P, Barriers::kGroup>;
  using Column = typename ThreadGroup::Column;
  using X = typename P::Edge;
  using A = typename P::Stream;
  constexpr int kVecs = P::kVecs;
  constexpr bool kChunked = P::kChunked, kLone = P::kLone == Lone::kAlways;
  // With registers to spare, a thread loads its next row while it works on this one. With too few, the weight and the
  // gradient of total take turns in theirs.
  constexpr bool kOneDtype = A::kVectorized && !std::is_same_v<A, Vectorized<Access::kMixed>>;
  constexpr bool kAhead = kOneDtype && (kLone || kVecs <= (A::kIs16Bit ? 2 : 1)), kCrowded = kVecs == 4;
  const int threads = blockDim.x * blockDim.y, thread = threadIdx.y * blockDim.x + threadIdx.x;

  extern __shared__ uint4 shared_sums[];
  const Column vecs = kChunked ? layout.vecs : kVecs, thread_bytes = layout.thread_bytes;
  char* block_sums =
      kChunked ? layout.spill + thread_bytes * threads * blockIdx.x : reinterpret_cast<char*>(shared_sums);
  const auto sums_of = [&](int owner, int slot) {
    return reinterpret_cast<SumVec<T>*>(block_sums + owner * thread_bytes) + slot * vecs;
  };
  const auto add_to = [&](int output, Column vec, const Vec<T>& terms) {
    if (layout.slots[output] < 0) return;
    SumVec<T>& sums = sums_of(thread, layout.slots[output])[vec];
    const SumVec<T> before = sums;
    sums = {before + terms};
  };

  // Knowing that the copy has 16 bits saves registers.
  const Buffer grad_copy{args.grad_copy.data,
                         args.grad_copy.dtype == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16};
  const bool has_copy = P::kMayCopy && grad_copy.data;
  typename X::Raw grad[kVecs]{}, copy[kVecs]{};
  typename A::Raw total[kVecs]{}, weight[kVecs]{};
  T next_rstd = 0, next_mean = 0;
  const auto load_weight = [&](Column chunk) {
    for (auto& vec : weight) vec = {};
    ThreadGroup::for_each_vec(chunk, P::has_weight(args) ? args.width : 0, [&](int k, Column column, int count) {
      weight[k] = A::load(args.weight, column, count);
    });
  };
  const auto load_row = [&](int64_t row, Column chunk) {
    const int64_t start = row * args.width;
    // Or else the last row's bits would keep their registers, in case a load is skipped.
    if (!kAhead) {
      for (int k = 0; k < kVecs; ++k) {
        grad[k] = copy[k] = {};
        total[k] = {};
      }
    }
    ThreadGroup::for_each_vec(chunk, ThreadGroup::width_of(args, row), [&](int k, Column column, int count) {
      grad[k] = X::load(row_of<X>(args.grad_normed, start), column, count);
      total[k] = A::load(row_of<A>(args.total, start), column, count);
      if (has_copy) copy[k] = X::load(row_of<X>(grad_copy, start), column, count);
    });
  };
  const auto load_rstd_mean = [&](int64_t row) {
    if (row >= args.rows) return;
    next_rstd = static_cast<const T*>(args.rstd_mean)[row];
    if (args.centred) next_mean = static_cast<const T*>(args.rstd_mean)[args.rows + row];
  };
  const auto vec_at = [&](Column chunk, int k) { return kChunked ? chunk / (blockDim.x * kVecSize) + k : k; };

  wait_for_earlier_kernels();
  for (Column i = 0; i < layout.outputs * vecs; ++i) sums_of(thread, 0)[i] = {Vec<T>(0)};
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  if (kAhead) load_row(ThreadGroup::first_row(), 0);
  load_rstd_mean(ThreadGroup::first_row());
  if (!kChunked && !kCrowded) load_weight(0);

  ThreadGroup group;
  for (int64_t top = int64_t{blockIdx.x} * blockDim.y; top < args.rows; top += step) {
    const int64_t row = top + threadIdx.y, start = row * args.width;
    group.take(args, row);
    const Vec<T> rstd(next_rstd), mean(next_mean);
    typename A::Raw direct[kVecs]{};
    const auto load_direct = [&](Column chunk) {
      if (kLone || !args.grad_total.data) return;
      group.for_each_vec(chunk, [&](int k, Column column, int count) {
        direct[k] = A::load(row_of<A>(args.grad_total, start), column, count);
      });
    };
    Vec<T> upstream[kVecs], unit[kVecs];  // the upstream gradient, and then its product with the weight
    const auto hold = [&](Column chunk) {
      if (kChunked) {
        load_weight(chunk);
        load_row(row, chunk);
      }
      group.for_each_place(chunk, [&](int k, int count, bool) {
        upstream[k] = X::upcast(args.grad_normed, grad[k]);
        if (has_copy) upstream[k] = upstream[k] + X::upcast(grad_copy, copy[k]);
        unit[k] = ((A::upcast(args.total, total[k]) - mean) * rstd).first(count);
      });
    };
    const auto scale = [&](int k) {
      if (kVecs > 2) A::forget(weight[k]);
      upstream[k] = upstream[k] * P::scale(args, weight[k], addend);
    };

    if (!kAhead && !kChunked) load_row(row, 0);
    if (kCrowded) load_weight(0);
    if (!kChunked && !kCrowded) load_direct(0);
    if (!kAhead) load_rstd_mean(row + step);
    auto kept = group.mask(args, start, 0);

    T sums[2] = {0, 0};
    group.for_each_chunk([&](Column chunk) {
      hold(chunk);
      if (kAhead) {
        load_row(row + step, 0);
        load_rstd_mean(row + step);
      }
      group.for_each_vec(chunk, [&](int k, Column, int) {
        const Column vec = vec_at(chunk, k);
        add_to(1, vec, upstream[k] * unit[k]);
        add_to(2, vec, upstream[k]);
        scale(k);
        sums[0] += upstream[k].sum();
        sums[1] += upstream[k].dot(unit[k]);
      });
    });
    if (kCrowded) load_direct(0);
    group.sum(sums);
    // The sums leave little of the L1 cache to loads in flight. Floats have enough on the way without this.
    if (A::kIs16Bit && !kAhead && row + step < args.rows) {
      prefetch_row<X>(args.grad_normed, row + step, args.width);
      prefetch_row<A>(args.total, row + step, args.width);
      prefetch_row<A>(args.grad_total, row + step, args.width);
    }

    const Vec<T> mean_scaled(args.centred ? sums[0] * inverse_width : 0), mean_scaled_unit(sums[1] * inverse_width);
    group.for_each_chunk([&](Column chunk) {
      if (kChunked) {
        load_direct(chunk);
        hold(chunk);
        if (chunk > 0) kept = group.mask(args, start, chunk);
      }
      group.for_each_vec(chunk, [&](int k, Column column, int count) {
        if (kChunked) scale(k);
        const Vec<T> grad_rows = math::norm_gradient(upstream[k], unit[k], mean_scaled, mean_scaled_unit, rstd);
        if (kLone) {
          if (args.grad_x.data) write<X>(row_of<X>(args.grad_x, start), column, count, grad_rows);
          return;
        }
        const Vec<T> grad_total = grad_rows + A::upcast(args.grad_total, direct[k]);
        const Vec<T> grad_x = grad_total * factors<T>(args.mask, kept[k]);
        if (args.grad_residual.data) write<A>(row_of<A>(args.grad_residual, start), column, count, grad_total);
        if (args.grad_x.data) write<X>(row_of<X>(args.grad_x, start), column, count, grad_x);
        add_to(0, vec_at(chunk, k), grad_x);
      });
    });
  }

  release_finish();
  __syncthreads();
  const Column row_vecs = divide_up(args.width, kVecSize);
  for (Column place = thread; place < layout.outputs * row_vecs; place += threads) {
    const int slot = place / row_vecs;
    const Column column = place % row_vecs * kVecSize, vec = column / kVecSize / blockDim.x;
    const int owner = column / kVecSize % blockDim.x;
    const auto of_group = [&](int t) -> Vec<T> {
      return t < blockDim.y ? sums_of(t * blockDim.x + owner, slot)[vec] : SumVec<T>{};
    };
    Vec<T> sum(0);
    // As trees of four, which round less than one long chain.
    for (int t = 0; t < blockDim.y; t += 4)
      sum = sum + ((of_group(t) + of_group(t + 1)) + (of_group(t + 2) + of_group(t + 3)));
    write<Scattered<T>>({layout.partial, sizeof(T) == 8 ? DType::kFloat64 : DType::kFloat32},
                        (blockIdx.x * int64_t{layout.outputs} + slot) * args.width + column,
                        vec_length<A>(args.width - column), sum);
  }
}

template <class P>
void launch_as(const NormBackwardArgs& args, SumsLayout layout, PartialSums partial, size_t room,
               const Launch& launch) {
  using T = typename P::Compute;
  dim3 block(group_threads(args, P::kVecs));
  layout.vecs = divide_up(args.width, block.x * P::kVecs * kVecSize) * P::kVecs;
  layout.thread_bytes = layout.outputs * layout.vecs * sizeof(SumVec<T>) + 16;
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
  // A column takes its sums, and at most one byte of a thread's padding. A thread group's last warp may run past the
  // row.
  const int64_t widest = room / (layout.outputs * launch.compute_bytes() + 1) - kWarp * 4 * kVecSize;
  const bool float_stream = all_float({args.total, args.weight, args.grad_total, args.grad_residual});
  const auto launch_plan = [&](auto plan) { launch_as<decltype(plan)>(args, layout, partial, room, launch); };
  const auto launch_16_bit = [&](auto access, const auto& fits) {
    using A = decltype(access);
    // A lone norm goes by the rows that a block gets through. A fused one spreads more work over a third vector.
    const auto groups = [&](int vecs) { return kMostThreads / group_threads(args, vecs); };
    const bool prefers_two = args.is_lone ? groups(2) * 3 >= groups(3) * 2 : fits_much_better(args, 2, 3);
    if (fits(2) && prefers_two) return with_unchunked_plan<A, A, 2>(args, launch_plan);
    if (fits(3)) return with_unchunked_plan<A, A, 3>(args, launch_plan);
    launch_plan(Plan<A, A, 4, false>{});
  };
  with_plan(args, launch.access, float_stream, widest, launch_16_bit, launch_plan);
}

}  // namespace leanops::cuda
