#pragma once

// How the norm kernels share out rows. A thread group takes a row and holds it in registers between its passes. A
// row too wide for that goes in chunks, which later passes read again from the cache.

#include <algorithm>
#include <initializer_list>

#include "ops/cuda/mask.cuh"
#include "ops/norm/cuda/launch.h"

namespace leanops::cuda {

constexpr int kLeastThreads = 2, kMostThreads = 512;

/// Whether a kernel supports lone norms. The common plans have too few registers to leave that to run time.
enum class Lone : uint8_t { kNever, kAlways, kSometimes };

/// What a norm kernel is compiled for. `Edge` reaches x, normed and their gradients, which under autocast have a dtype
/// of their own, and `Stream` everything else. A thread holds `kVecsPerThread` vectors of a row.
template <class EdgeAccess, class StreamAccess, int kVecsPerThread, bool kIsChunked, Lone kIsLone = Lone::kSometimes>
struct Plan {
  using Edge = EdgeAccess;
  using Stream = StreamAccess;
  using Compute = typename Stream::Compute;
  static constexpr int kVecs = kVecsPerThread;
  static constexpr bool kChunked = kIsChunked;
  static constexpr Lone kLone = kIsLone;
  /// Only where dtypes differ can there be a 16-bit copy of a float32 result.
  static constexpr bool kMayCopy = !Edge::kVectorized || std::is_same_v<Edge, Vectorized<Access::kMixed>>;

  static LEANOPS_INLINE bool is_lone(const NormArgs& args) {
    return kLone == Lone::kSometimes ? args.is_lone : kLone == Lone::kAlways;
  }

  /// Only a lone norm may lack a weight, or add to it.
  static LEANOPS_INLINE bool has_weight(const NormArgs& args) { return kLone == Lone::kNever || args.weight.data; }

  static LEANOPS_INLINE Vec<Compute> scale(const NormArgs& args, const typename Stream::Raw& weight, Compute addend) {
    const Vec<Compute> values = Stream::upcast(args.weight, weight);
    return kLone == Lone::kNever ? values : values + Vec<Compute>(addend);
  }
};

/// With a barrier for each thread group, one's loads overlap another's maths, but few blocks fit on a multiprocessor.
enum class Barriers : uint8_t { kBlock, kGroup };

/// A thread group is one row of the block: whole warps, or a power of two of one warp's lanes.
template <class P, Barriers kBarriers>
class ThreadGroup {
 public:
  using A = typename P::Stream;
  using T = typename A::Compute;
  using Column = std::conditional_t<P::kChunked, int64_t, uint32_t>;

  static LEANOPS_INLINE int64_t first_row() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }

  /// Past the last row a thread group gets no vectors, but still joins its warp's sums.
  static LEANOPS_INLINE Column width_of(const NormArgs& args, int64_t row) { return row < args.rows ? args.width : 0; }

  LEANOPS_INLINE void take(const NormArgs& args, int64_t row) { width_ = width_of(args, row); }

  LEANOPS_INLINE bool leads() const { return threadIdx.x == 0 && width_ > 0; }

  /// Calls `body(chunk)` with the first column of each.
  template <class Body>
  LEANOPS_INLINE void for_each_chunk(const Body& body) const {
    if constexpr (P::kChunked) {
      for (Column chunk = 0; chunk < width_; chunk += blockDim.x * P::kVecs * kVecSize) body(chunk);
    } else {
      body(Column{0});
    }
  }

  /// Calls `body(k, column, count)` for each vector that the thread has in the chunk.
  template <class Body>
  static LEANOPS_INLINE void for_each_vec(Column chunk, Column width, const Body& body) {
#pragma unroll
    for (int k = 0; k < P::kVecs; ++k) {
      const Column column = column_of(chunk, k);
      if (column < width) body(k, column, vec_length<A>(width - column));
    }
  }

  template <class Body>
  LEANOPS_INLINE void for_each_vec(Column chunk, const Body& body) const {
    for_each_vec(chunk, width_, body);
  }

  /// Calls `body(k, count, is_in_row)` for those vectors and for the ones past the row's end, with no branch.
  template <class Body>
  LEANOPS_INLINE void for_each_place(Column chunk, const Body& body) const {
#pragma unroll
    for (int k = 0; k < P::kVecs; ++k) {
      const Column column = column_of(chunk, k);
      body(k, column < width_ ? vec_length<A>(width_ - column) : kVecSize, column < width_);
    }
  }

  /// The mask of the thread's vectors in a chunk of the row that starts at flat position `start`.
  static LEANOPS_INLINE BatchMask<P::kVecs> mask(const NormArgs& args, int64_t start, Column chunk) {
    return {args.mask, P::kLone != Lone::kAlways && args.drops, start + column_of(chunk, 0), blockDim.x * kVecSize};
  }

  /// Sums each value over the thread group. Every thread gets the same bits.
  template <int kValues>
  LEANOPS_INLINE void sum(T (&values)[kValues]) {
    if (blockDim.x < kWarp) return sum_lanes(values, blockDim.x);
    sum_lanes(values, kWarp);
    if (blockDim.x == kWarp) return;
    // Two buffers alternate: a warp may start the next sum while another still reads this one.
    constexpr int kMostWarps = kMostThreads / kWarp;
    __shared__ T shared[2][kValues][kMostWarps];
    const int warps = blockDim.x / kWarp, first = threadIdx.y * warps, source = threadIdx.x % kMostWarps;
    stage_ ^= 1;
#pragma unroll
    for (int v = 0; v < kValues; ++v) {
      if (threadIdx.x % kWarp == 0) shared[stage_][v][first + threadIdx.x / kWarp] = values[v];
    }
    if (kBarriers == Barriers::kBlock) {
      __syncthreads();
    } else {
      asm volatile("bar.sync %0, %1;" ::"r"(threadIdx.y + 1), "r"(blockDim.x) : "memory");
    }
#pragma unroll
    for (int v = 0; v < kValues; ++v) values[v] = source < warps ? shared[stage_][v][first + source] : T(0);
    sum_lanes(values, kMostWarps);
  }

 private:
  static LEANOPS_INLINE Column column_of(Column chunk, int k) {
    return chunk + (k * blockDim.x + threadIdx.x) * kVecSize;
  }

  template <int kValues>
  static LEANOPS_INLINE void sum_lanes(T (&values)[kValues], int lanes) {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      if (distance >= kLeastThreads && distance >= lanes) continue;
#pragma unroll
      for (T& value : values) value += __shfl_xor_sync(kAllLanes, value, distance);
    }
  }

  Column width_ = 0;
  int stage_ = 0;
};

/// A row of a contiguous buffer, which may be missing.
template <class A>
LEANOPS_INLINE Buffer row_of(const Buffer& buffer, int64_t start) {
  return {address_of(buffer.data, A::dtype_of(buffer), start), buffer.dtype};
}

/// Starts a row on its way into the L2 cache, which takes no register. A thread group has a thread for each of its
/// lines.
template <class A>
LEANOPS_INLINE void prefetch_row(const Buffer& buffer, int64_t row, int64_t width) {
  constexpr int kLineBytes = 128;
  const DType dtype = A::dtype_of(buffer);
  if (!buffer.data || threadIdx.x * kLineBytes >= static_cast<int>(width) * bytes_of(dtype)) return;
  asm volatile(
      "prefetch.global.L2 [%0];" ::"l"(address_of(buffer.data, dtype, row * width) + threadIdx.x * kLineBytes));
}

inline unsigned group_threads(const NormArgs& args, int vecs) {
  const int64_t needed = divide_up(args.width, vecs * kVecSize);
  if (needed > kWarp) return std::min<int64_t>(divide_up(needed, kWarp) * kWarp, kMostThreads);
  unsigned threads = kLeastThreads;
  while (threads < needed) threads *= 2;
  return threads;
}

/// The vectors that a thread group has room for. Those past the row's end take time too.
inline unsigned group_places(const NormArgs& args, int vecs) {
  return group_threads(args, vecs) * vecs;
}

inline bool fits_much_better(const NormArgs& args, int vecs, int other) {
  return group_places(args, vecs) * 4 <= group_places(args, other) * 3;
}

/// Whether all that `Plan::Stream` reaches is float32.
inline bool all_float(std::initializer_list<Buffer> buffers) {
  return std::all_of(buffers.begin(), buffers.end(), [](Buffer b) { return !b.data || b.dtype == DType::kFloat32; });
}

template <class Edge, class Stream, int kVecsPerThread, class Body>
void with_unchunked_plan(const NormArgs& args, const Body& body) {
  if constexpr (!Stream::kVectorized) {
    body(Plan<Edge, Stream, kVecsPerThread, false>{});
  } else if (args.is_lone) {
    body(Plan<Edge, Stream, kVecsPerThread, false, Lone::kAlways>{});
  } else {
    body(Plan<Edge, Stream, kVecsPerThread, false, Lone::kNever>{});
  }
}

/// Calls `body(plan)` with the best one for a kernel that can hold rows of up to `widest`. Where all is in one 16-bit
/// dtype and four vectors hold the row, the kernel chooses for itself, in `launch_16_bit(access, fits)`.
template <class Launch16Bit, class Body>
void with_plan(const NormArgs& args, Access access, bool float_stream, int64_t widest, const Launch16Bit& launch_16_bit,
               const Body& body) {
  using Mixed = Vectorized<Access::kMixed>;
  using Float = Vectorized<Access::kFloat32>;
  const auto fits = [&](int vecs) { return args.width <= std::min<int64_t>(widest, kMostThreads * vecs * kVecSize); };
  with_access<Scattered<float>>(access, [&](auto a) {
    using A = decltype(a);
    if constexpr (A::kIs16Bit) {
      if (fits(4)) return launch_16_bit(a, fits);
    } else if (fits(2)) {
      if constexpr (std::is_same_v<A, Mixed>) {
        if (float_stream && !args.is_lone && fits(1) && fits_much_better(args, 1, 2))
          return body(Plan<A, Float, 1, false, Lone::kNever>{});
        if (float_stream) return with_unchunked_plan<A, Float, 2>(args, body);
      }
      return with_unchunked_plan<A, A, 2>(args, body);
    }
    using Any = std::conditional_t<A::kVectorized, Mixed, A>;
    body(Plan<Any, Any, 2, true>{});
  });
}

}  // namespace leanops::cuda
