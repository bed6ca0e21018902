#pragma once

// How the norm kernels share out rows. A team of threads takes a row and holds it in registers between its passes. A
// row too wide for that goes in chunks, which later passes read again from the cache.

#include <algorithm>

#include "ops/cuda/mask.cuh"

#ifndef T_NARROW_PACKS
#define T_NARROW_PACKS 4
#endif
#ifndef T_WIDE_PACKS
#define T_WIDE_PACKS 2
#endif

namespace leanops::cuda {

constexpr int kLeastThreads = 8, kMostThreads = 512;

/// The packs of a row that a thread holds.
template <class A>
constexpr int kHeldPacks = A::kNarrow ? T_NARROW_PACKS : T_WIDE_PACKS;

/// With a barrier for each team, one's loads overlap another's maths, but few blocks fit on a multiprocessor.
enum class Barriers : uint8_t { kBlock, kTeam };

/// A team is one row of the block: whole warps, or a power of two of one warp's lanes.
template <class A, bool kChunked, Barriers kBarriers>
class Team {
 public:
  using T = typename A::Compute;
  using Column = std::conditional_t<kChunked, int64_t, uint32_t>;

  /// Calls `body(row)` on each of the team's rows. Past the last it gets no packs, but still joins its warp's sums.
  template <class Body>
  LEANOPS_INLINE void for_each_row(const NormArgs& args, const Body& body) {
    for (int64_t top = int64_t{blockIdx.x} * blockDim.y; top < args.rows; top += int64_t{gridDim.x} * blockDim.y) {
      const int64_t row = top + threadIdx.y;
      width_ = row < args.rows ? args.width : 0;
      body(min(row, args.rows - 1));
    }
  }

  LEANOPS_INLINE bool leads() const { return threadIdx.x == 0 && width_ > 0; }

  /// Calls `body(chunk)` with the first column of each.
  template <class Body>
  LEANOPS_INLINE void for_each_chunk(const Body& body) const {
    if constexpr (kChunked) {
      for (Column chunk = 0; chunk < width_; chunk += blockDim.x * kHeldPacks<A> * kPack) body(chunk);
    } else {
      body(Column{0});
    }
  }

  /// Calls `body(k, column, count)` for each pack that the thread has in the chunk.
  template <class Body>
  static LEANOPS_INLINE void for_each_pack(Column chunk, Column width, const Body& body) {
#pragma unroll
    for (int k = 0; k < kHeldPacks<A>; ++k) {
      const Column column = chunk + (k * blockDim.x + threadIdx.x) * kPack;
      if (column < width) body(k, column, pack_length<A>(width - column));
    }
  }

  template <class Body>
  LEANOPS_INLINE void for_each_pack(Column chunk, const Body& body) const {
    for_each_pack(chunk, width_, body);
  }

  /// Sums each value over the team. Every thread gets the same bits.
  template <int kValues>
  LEANOPS_INLINE void sum(T (&values)[kValues]) {
    sum_lanes(values, blockDim.x);
    if (blockDim.x <= kWarp) return;
    // Two buffers by turns: a warp may start the next sum while another still reads this one.
    constexpr int kMostWarps = kMostThreads / kWarp;
    __shared__ T shared[2][kValues][kMostWarps];
    const int warps = blockDim.x / kWarp, first = threadIdx.y * warps, source = threadIdx.x % kMostWarps;
    turn_ ^= 1;
#pragma unroll
    for (int v = 0; v < kValues; ++v) {
      if (threadIdx.x % kWarp == 0) shared[turn_][v][first + threadIdx.x / kWarp] = values[v];
    }
    if (kBarriers == Barriers::kBlock) {
      __syncthreads();
    } else {
      asm volatile("bar.sync %0, %1;" ::"r"(threadIdx.y + 1), "r"(blockDim.x) : "memory");
    }
#pragma unroll
    for (int v = 0; v < kValues; ++v) values[v] = source < warps ? shared[turn_][v][first + source] : T(0);
    sum_lanes(values, kMostWarps);
  }

 private:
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
  int turn_ = 0;
};

/// The mask of one row. A regular one is a single run of whole blocks.
template <class A>
class RowMask {
 public:
  LEANOPS_INLINE RowMask(const NormArgs& args, int64_t start)
      : start_(A::kRegular && args.drops ? locate(args.mask.walk, start).offset : start) {}

  LEANOPS_INLINE auto factors(const NormArgs& args, int64_t column, int count) const {
    using T = typename A::Compute;
    if (!args.drops) return Pack<T>(1);
    if (A::kRegular) return block_factors<T>(args.mask, start_ + column);
    return pack_factors<A>(args.mask, start_ + column, count);
  }

 private:
  int64_t start_;
};

/// A row of a contiguous buffer, which may be missing.
template <class A>
LEANOPS_INLINE Buffer row_of(const Buffer& buffer, int64_t start) {
  return {address_of(buffer.data, A::dtype_of(buffer), start), buffer.dtype};
}

template <class A>
bool fits_in_registers(const NormArgs& args) {
  return args.width <= kMostThreads * kHeldPacks<A> * kPack;
}

template <class A>
unsigned team_threads(const NormArgs& args) {
  const int64_t needed = divide_up(args.width, kHeldPacks<A> * kPack);
  if (needed <= kWarp / 2) return needed <= kLeastThreads ? kLeastThreads : kWarp / 2;
  return std::min<int64_t>(divide_up(needed, kWarp) * kWarp, kMostThreads);
}

}  // namespace leanops::cuda
