// A bad target must stop a release build too.
#undef NDEBUG
#include <cassert>

#include "ops/cross_entropy/cuda/rows.cuh"

namespace leanops::cuda {
namespace {

constexpr int kLossThreads = 256, kLossSumThreads = 1024, kLossGradientThreads = 128;

/// Up to this many classes a warp takes a row. Beyond, a block does.
constexpr int64_t kMostClassesForAWarp = 4096;

/// Vectors that a thread loads before it waits for one.
template <class A>
constexpr int kLossVecs = A::kIs16Bit      ? 4
                          : A::kVectorized ? 2
                                           : 1;

/// The vectors of a row that one warp takes going back. Finding its row costs a thread as much as four vectors do.
constexpr int kStretch = 8 * kWarp;

#if __CUDA_ARCH__ == 750
constexpr int kVectorizedLossBlocks = 4;  // Turing has room for only 1024 threads.
#else
constexpr int kVectorizedLossBlocks = 5;
#endif

/// These leave a thread 48 registers, or 80 if it copies or transforms; and 72, or 96 if it transforms.
template <class A, bool kCopies>
constexpr int kLossBlocks = !A::kVectorized             ? 1
                            : kCopies || A::kTransforms ? 3
                                                        : kVectorizedLossBlocks;
template <class A>
constexpr int kLossGradientBlocks = !A::kVectorized  ? 1
                                    : A::kTransforms ? 5
                                                     : 7;

/// A way to move vectors, and whether they are scaled or capped. Those that are not pay nothing for it.
template <class Base, bool kTransformed>
struct LogitAccess : Base {
  static constexpr bool kTransforms = kTransformed;

  struct Math : Base::Math {
    template <class P>
    static LEANOPS_INLINE P tanh(const P& a) {
      return P::from([&](int j) { return ::tanh(a[j]); });
    }
  };
};

template <class A, class T = typename A::Compute>
LEANOPS_INLINE auto transformed(const LossArgs& args, const Vec<T>& x) {
  if constexpr (std::is_same_v<T, float>) {
    return args.float_transform.template at<typename A::Math>(x);
  } else {
    return args.transform.template at<typename A::Math>(x);
  }
}

template <class A, class T = typename A::Compute>
LEANOPS_INLINE Vec<T> logits_of(const LossArgs& args, const Vec<T>& x) {
  if constexpr (A::kTransforms) {
    return transformed<A>(args, x).value;
  } else {
    return x;
  }
}

template <class T>
LEANOPS_INLINE T smoothing_of(const LossArgs& args) {
  return std::is_same_v<T, float> ? args.float_smoothing : args.smoothing;
}

template <class T>
LEANOPS_INLINE math::SoftmaxStats<T> softmax_stats_of(const LossArgs& args) {
  return {static_cast<T*>(args.softmax_stats), args.rows};
}

/// Passes over NaN, which the exponentials keep.
template <class T>
LEANOPS_INLINE T largest_of(const Vec<T>& x, T top) {
#pragma unroll
  for (int j = 0; j < kVecSize; ++j) top = ::fmax(top, x[j]);
  return top;
}

/// Every lane gets that of the whole warp.
template <class T>
LEANOPS_INLINE math::RowSummary<T> joined_over_warp(math::RowSummary<T> summary) {
  T top = summary.largest;
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    top = ::fmax(top, __shfl_xor_sync(kAllLanes, top, distance));
  summary.raise_to(top);
  return {top, warp_sum(summary.exponentials), warp_sum(summary.total)};
}

/// Summarises this thread's share of a row, which the threads along the block's x share. The copy's stores are aligned.
template <class A, bool kCopies, class T = typename A::Compute>
LEANOPS_INLINE math::RowSummary<T> summarise(const LossArgs& args, const Buffer& row, const Buffer& copy,
                                             bool smooths) {
  constexpr int kVecs = kLossVecs<A>;
  const int skew = kCopies ? skew_between(row, copy) : 0;
  const RowCut cut(kCopies ? copy : row, args.classes, skew != 0 ? kVecSize : 0);
  math::RowSummary<T> summary;
  const auto add_exponentials = [&](const Vec<T>& x) {
    summary.exponentials += math::exp_below<typename A::Math>(x, Vec<T>(summary.largest)).sum();
  };

  if (const RowCut::Edge edge = cut.edge_of(threadIdx.x); threadIdx.x < kWarp && edge.count > 0) {
    const Vec<T> stored = read<Scattered<T>>(row, edge.column, edge.count), given = logits_of<A>(args, stored);
    if (kCopies) write<Scattered<T>>(copy, edge.column, edge.count, stored);
    const auto x = Vec<T>::from([&](int j) { return j < edge.count ? given[j] : -std::numeric_limits<T>::infinity(); });
    summary.raise_to(largest_of(x, summary.largest));
    add_exponentials(x);
    summary.total = given.sum();
  }

  for (int64_t first = threadIdx.x; first < cut.vecs(); first += kVecs * blockDim.x) {
    const auto for_each_vec = [&](const auto& body) {
#pragma unroll
      for (int k = 0; k < kVecs; ++k) {
        if (k == 0 || first + k * blockDim.x < cut.vecs()) body(k);
      }
    };
    typename A::Raw raw[kVecs]{};
    SkewedVec<A> vecs[kVecs];
    for_each_vec([&](int k) { vecs[k].load(row, cut.column_of(first + k * blockDim.x), skew); });
    for_each_vec([&](int k) {
      raw[k] = vecs[k].raw(skew);
      if (kCopies) A::store(copy, cut.column_of(first + k * blockDim.x), kVecSize, raw[k]);
    });
    T top = summary.largest;
    // An upcast is cheaper to repeat than to keep, and a tanh is not.
    Vec<T> kept[kVecs]{};
    for_each_vec([&](int k) {
      kept[k] = logits_of<A>(args, A::upcast(row, raw[k]));
      top = largest_of(kept[k], top);
      if (!A::kTransforms) A::forget(raw[k]);
    });
    summary.raise_to(top);
    for_each_vec([&](int k) {
      const Vec<T> x = A::kTransforms ? kept[k] : A::upcast(row, raw[k]);
      add_exponentials(x);
      if (smooths) summary.total += x.sum();
    });
  }
  return summary;
}

/// This thread's share of a row.
template <class A, class T = typename A::Compute>
LEANOPS_INLINE void write_zeros(const Buffer& row, int64_t classes) {
  const RowCut cut(row, classes, /*margin=*/0);
  if (const RowCut::Edge edge = cut.edge_of(threadIdx.x); threadIdx.x < kWarp && edge.count > 0) {
    write<Scattered<T>>(row, edge.column, edge.count, Vec<T>(0));
  }
  for (int64_t vec = threadIdx.x; vec < cut.vecs(); vec += blockDim.x) {
    write<A>(row, cut.column_of(vec), kVecSize, Vec<T>(0));
  }
}

/// A block is one warp for each of several rows, or all of its threads for one.
template <class A, bool kCopies, class T = typename A::Compute>
__global__ void __launch_bounds__(kLossThreads, kLossBlocks<A, kCopies>)
    loss_kernel(const __grid_constant__ LossArgs args, const __grid_constant__ Buffer copies, T* losses) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (row >= args.rows) return;
  const math::SoftmaxStats<T> softmax_stats = softmax_stats_of<T>(args);
  if (row == 0 && threadIdx.x == 0) softmax_stats.divisor() = 1;
  const RowIndex index(row, args.inner);
  const int64_t target = args.target[index.offset(args.target_strides)];
  const Buffer copy = from_element(copies, row * args.classes);
  if (target == args.ignore_index) {
    if (kCopies) write_zeros<A>(copy, args.classes);
    if (threadIdx.x == 0) losses[row] = softmax_stats.largest(row) = softmax_stats.reciprocal(row) = 0;
    return;
  }
  if (target < 0 || target >= args.classes) {
    if (threadIdx.x == 0) assert(!"leanops.cross_entropy: target must be a class or the ignore_index");
    return;
  }

  const Buffer logits = from_element(args.logits, index.offset(args.logits_strides));
  const T picked = logits_of<A>(args, read<Scattered<T>>(logits, target, 1))[0], smoothing = smoothing_of<T>(args);
  math::RowSummary<T> summary = joined_over_warp(summarise<A, kCopies>(args, logits, copy, smoothing != 0));
  if (blockDim.x > kWarp) {
    __shared__ T of_warps[3][kLossThreads / kWarp];
    if (const unsigned warp = threadIdx.x / kWarp; threadIdx.x % kWarp == 0) {
      of_warps[0][warp] = summary.largest;
      of_warps[1][warp] = summary.exponentials;
      of_warps[2][warp] = summary.total;
    }
    __syncthreads();
    if (threadIdx.x >= kWarp) return;
    summary = {};
    if (const unsigned warp = threadIdx.x; warp < kLossThreads / kWarp) {
      summary = {of_warps[0][warp], of_warps[1][warp], of_warps[2][warp]};
    }
    summary = joined_over_warp(summary);
  }
  if (threadIdx.x != 0) return;
  summary.save(softmax_stats, row);
  losses[row] = summary.loss(picked, args.classes, smoothing);
}

/// One block adds the rows' losses in a fixed order, and counts the rows.
template <class T>
__global__ void __launch_bounds__(kLossSumThreads)
    loss_sum_kernel(const __grid_constant__ LossArgs args, const T* losses, T* loss, bool averages) {
  double sum = 0;
  int64_t count = 0;
#pragma unroll 4
  for (int64_t row = threadIdx.x; row < args.rows; row += kLossSumThreads) {
    sum += losses[row];
    count += args.target[RowIndex(row, args.inner).offset(args.target_strides)] != args.ignore_index;
  }
  static_assert(kLossSumThreads == kWarp * kWarp);
  __shared__ double sums[kWarp];
  __shared__ int64_t counts[kWarp];
  sum = warp_sum(sum);
  count = warp_sum(count);
  if (threadIdx.x % kWarp == 0) {
    sums[threadIdx.x / kWarp] = sum;
    counts[threadIdx.x / kWarp] = count;
  }
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  sum = warp_sum(sums[threadIdx.x]);
  count = warp_sum(counts[threadIdx.x]);
  if (threadIdx.x != 0) return;
  const double divisor = averages ? static_cast<double>(count) : 1;
  softmax_stats_of<T>(args).divisor() = static_cast<T>(divisor);
  *loss = static_cast<T>(sum / divisor);
}

/// Each of a row's `warps` takes a stretch of its vectors, and the first its edges too. The stores are aligned.
template <class A, class T = typename A::Compute>
__global__ void __launch_bounds__(kLossGradientThreads, kLossGradientBlocks<A>)
    loss_gradient_kernel(const __grid_constant__ LossGradientArgs args, const __grid_constant__ Divisor warps) {
  using Math = typename A::Math;
  constexpr int kVecs = kLossVecs<A>;
  int64_t row = (int64_t{blockIdx.x} * kLossGradientThreads + threadIdx.x) / kWarp;
  const int64_t warp = take_digit(row, warps);
  if (row >= args.rows) return;
  const RowIndex index(row, args.inner);
  const int64_t target = args.target[index.offset(args.target_strides)];
  const T grad = static_cast<const T*>(args.grad)[index.offset(args.grad_strides)];
  const math::RowGradient<T> gradient(softmax_stats_of<const T>(args), row, grad, args.classes, smoothing_of<T>(args));
  const bool counts = target != args.ignore_index;

  const Buffer logits = from_element(args.logits, index.offset(args.logits_strides));
  const Buffer out = from_element(args.out, row * args.out_stride);
  const int skew = skew_between(logits, out);
  // The margin keeps the 16-byte loads that cover a skewed vector inside the row.
  const RowCut cut(out, args.classes, skew != 0 ? kVecSize : 0);
  const auto gradient_of_logits = [&](const Vec<T>& x, int target_lane) {
    // One vector of a row holds the target, and the others need not pay for that.
    if (target_lane < 0 || target_lane >= kVecSize) return gradient.template of<Math>(x, Vec<T>(gradient.other_label));
    return gradient.template of<Math>(
        x, Vec<T>::from([&](int j) { return j == target_lane ? gradient.target_label : gradient.other_label; }));
  };
  const auto gradient_of = [&](const Vec<T>& x, int target_lane) {
    if constexpr (A::kTransforms) {
      const auto z = transformed<A>(args, x);
      return gradient_of_logits(z.value, target_lane) * z.slope;
    } else {
      return gradient_of_logits(x, target_lane);
    }
  };
  const auto columns_to_target = [&](int64_t column) {
    return static_cast<int>(max(min(target - column, int64_t{kStretch * kVecSize}), int64_t{-1}));
  };

  // From here on, offsets count from this thread's first vector, and fit 32 bits.
  const int lane = threadIdx.x % kWarp;
  const int64_t first = warp * kStretch + lane, column = cut.column_of(first);
  const int end = static_cast<int>(min(cut.vecs() - first, int64_t{kStretch})) * kVecSize;
  const int to_target = columns_to_target(column);
  const Buffer from = from_element(logits, column), to = from_element(out, column);
#pragma unroll 1
  for (int start = 0; start < end; start += kVecs * kWarp * kVecSize) {
    const auto for_each_vec = [&](const auto& body) {
#pragma unroll
      for (int k = 0; k < kVecs; ++k) {
        if (const int offset = start + k * kWarp * kVecSize; k == 0 || offset < end) body(k, offset);
      }
    };
    if (!counts) {
      for_each_vec([&](int /*k*/, int offset) { write<A>(to, offset, kVecSize, Vec<T>(0)); });
      continue;
    }
    SkewedVec<A> vecs[kVecs];
    for_each_vec([&](int k, int offset) { vecs[k].load(from, offset, skew); });
    for_each_vec([&](int k, int offset) {
      write<A>(to, offset, kVecSize, gradient_of(A::upcast(from, vecs[k].raw(skew)), to_target - offset));
    });
  }
  if (warp != 0) return;
  if (const RowCut::Edge edge = cut.edge_of(lane); edge.count > 0) {
    const Vec<T> x = read<Scattered<T>>(logits, edge.column, edge.count);
    write<Scattered<T>>(out, edge.column, edge.count,
                        counts ? gradient_of(x, columns_to_target(edge.column)) : Vec<T>(0));
  }
}

/// Calls `launch` with a value of the LogitAccess for the whole vectors of these logits.
template <class Launcher>
void with_access_to(const LossArgs& args, const Launcher& launch) {
  const auto body = [&](auto base) {
    using Base = decltype(base);
    args.transforms ? launch(LogitAccess<Base, true>{}) : launch(LogitAccess<Base, false>{});
  };
  switch (args.logits.dtype) {
    case DType::kFloat16:
      return body(Vectorized<Access::kFloat16>{});
    case DType::kBFloat16:
      return body(Vectorized<Access::kBFloat16>{});
    case DType::kFloat32:
      return body(Vectorized<Access::kFloat32>{});
    case DType::kFloat64:
      return body(Scattered<double>{});
  }
}

}  // namespace

void launch_loss(const LossArgs& args, const Buffer& copy, void* loss, bool reduces, bool averages,
                 const Launch& launch) {
  with_access_to(args, [&](auto access) {
    using A = decltype(access);
    using T = typename A::Compute;
    T* losses = static_cast<T*>(reduces ? launch.scratch(args.rows * sizeof(T)) : loss);
    const int group = args.classes <= kMostClassesForAWarp ? kWarp : kLossThreads;
    const dim3 block(group, kLossThreads / group);
    const auto kernel = copy.data ? loss_kernel<A, true> : loss_kernel<A, false>;
    kernel<<<divide_up(args.rows, block.y), block, 0, launch.stream>>>(args, copy, losses);
    if (reduces)
      loss_sum_kernel<<<1, kLossSumThreads, 0, launch.stream>>>(args, losses, static_cast<T*>(loss), averages);
  });
}

void launch_loss_gradient(const LossGradientArgs& args, const Launch& launch) {
  with_access_to(args, [&](auto access) {
    using A = decltype(access);
    const int64_t warps = divide_up(args.classes, kStretch * kVecSize);
    const int64_t blocks = divide_up(args.rows * warps, kLossGradientThreads / kWarp);
    loss_gradient_kernel<A><<<blocks, kLossGradientThreads, 0, launch.stream>>>(args, Divisor(warps));
  });
}

}  // namespace leanops::cuda
