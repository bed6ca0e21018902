#pragma once

// Tiles on their way between device memory, shared memory and registers.
//
// In shared memory a tile is one or two *panels* of 64 x 64 16-bit elements. Vector c of row r lies in place c ^ r % 8
// of that row, which is the layout that Hopper's wgmma reads, and spares ldmatrix any bank conflict.
//
// In registers a warp has 16 of a panel's rows. Element i of a thread's 32 is in row `lane / 4 + 8 * half_of(i)` of
// those, and column `2 * (lane % 4) + column_of(i)`.

#include "ops/cuda/pairs.cuh"
#include "ops/cuda/vec.cuh"
#include "ops/scaled_dot_product_attention/cuda/head.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define LEANOPS_HOPPER 1
#else
#define LEANOPS_HOPPER 0
#endif

namespace leanops::cuda::attention {

constexpr int kGroupThreads = 4 * kWarp;
constexpr int kWarpRows = 16;
constexpr int kAccumulatorSize = kTile * kTile / kGroupThreads;
constexpr int kRowBytes = 2 * kTile, kPanelBytes = kTile * kRowBytes;

using Accumulator = float[kAccumulatorSize];
using Fragment = uint32_t[kAccumulatorSize / 2];

constexpr LEANOPS_INLINE int half_of(int i) {
  return i / 2 % 2;
}

constexpr LEANOPS_INLINE int column_of(int i) {
  return i / 4 * 8 + i % 2;
}

LEANOPS_INLINE int lane() {
  return threadIdx.x % kWarp;
}

LEANOPS_INLINE uint32_t group_thread() {
  return threadIdx.x % kGroupThreads;
}

/// Returns the warp's index within its group.
LEANOPS_INLINE int warp() {
  return threadIdx.x / kWarp % 4;
}

/// Returns the group's index within its block. The shuffle tells the compiler that a warp's threads agree.
template <int kGroups>
LEANOPS_INLINE int group() {
  return kGroups == 1 ? 0 : __shfl_sync(kAllLanes, threadIdx.x / kGroupThreads, 0);
}

/// The thread's upper or lower row of a tile.
LEANOPS_INLINE int own_row(int half) {
  return warp() * kWarpRows + lane() / 4 + 8 * half;
}

/// Reduces a value over the four threads that share a row.
template <class Combine>
LEANOPS_INLINE float across_row(float value, const Combine& combine) {
  value = combine(value, __shfl_xor_sync(kAllLanes, value, 1));
  return combine(value, __shfl_xor_sync(kAllLanes, value, 2));
}

LEANOPS_INLINE float row_sum(float value) {
  return across_row(value, [](float a, float b) { return a + b; });
}

/// Describes one head's matrix of 16-bit elements, in device memory. Rows are named by their positions.
struct Matrix {
  LEANOPS_INLINE Matrix(const Matrices& all, const HeadIndex& head, const Range& rows, int columns)
      : data(static_cast<uint16_t*>(all.data) + head.offset(all.strides) + rows.shift * all.strides.row),
        stride(all.strides.row),
        rows(rows),
        columns(columns) {}

  uint16_t* data;
  uint32_t stride;
  Range rows;
  int columns;
};

/// The matrices that one head of queries works on.
class HeadOperands {
 public:
  LEANOPS_INLINE HeadOperands(const Problem& problem, const Head& head)
      : problem_(problem), head_(head), key_head_(head.with_head(head.at[2] / problem.heads_per_key)) {}

  LEANOPS_INLINE Matrix like_query(const Matrices& all) const { return {all, head_, head_.queries, problem_.width}; }
  LEANOPS_INLINE Matrix like_key(const Matrices& all) const { return {all, key_head_, head_.keys, problem_.width}; }
  LEANOPS_INLINE Matrix like_value(const Matrices& all) const {
    return {all, key_head_, head_.keys, problem_.value_width};
  }
  LEANOPS_INLINE Matrix like_output(const Matrices& all) const {
    return {all, head_, head_.queries, problem_.value_width};
  }

  LEANOPS_INLINE Matrix query() const { return like_query(problem_.query); }
  LEANOPS_INLINE Matrix key() const { return like_key(problem_.key); }
  LEANOPS_INLINE Matrix value() const { return like_value(problem_.value); }

 private:
  const Problem& problem_;
  Head head_, key_head_;
};

/// The block's dynamic shared memory. Panels start at multiples of 1024 bytes.
LEANOPS_INLINE char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

LEANOPS_INLINE uint32_t address_of(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

LEANOPS_INLINE int place_of(int row, int vec) {
  return row * kRowBytes + (vec ^ row % 8) * 16;
}

/// Starts copying up to 16 bytes. The rest become zeros.
LEANOPS_INLINE void start_copy(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

/// A thread's part in copying the tiles of a matrix to shared memory, which `kThreads` do together. What lies outside
/// the matrix becomes zeros.
template <int kPanels, int kThreads, bool kWholeVecs = true>
class TileSource {
 public:
  LEANOPS_INLINE explicit TileSource(const Matrix& from, int first_column = 0)
      : row_bytes_(from.stride * 2),
        corner_(reinterpret_cast<const char*>(from.data + first_column + vec() * kVecSize) +
                uint64_t{row_bytes_} * row()),
        columns_left_(from.columns - first_column - vec() * kVecSize),
        rows_left_(columns_left_ > 0 ? from.rows.end - row() : 0),
        rows_(from.rows) {}

  LEANOPS_INLINE void start(uint32_t tile, uint32_t first_row) const {
#pragma unroll
    for (int done = 0; done < kTile; done += kThreads / 8) {
      const char* from = corner_ + uint64_t{row_bytes_} * (first_row + done);
      const bool has_row =
          static_cast<int>(first_row + done) < rows_left_ && !rows_.starts_after(first_row + done + row());
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const bool is_inside = has_row && (panel == 0 || columns_left_ > kTile);
        start_copy(tile + panel * kPanelBytes + done * kRowBytes + place_of(row(), vec()), from + panel * kRowBytes,
                   is_inside ? (kWholeVecs ? 16 : 2 * min(columns_left_, kVecSize)) : 0);
      }
    }
  }

 private:
  static LEANOPS_INLINE int row() { return (kThreads == kGroupThreads ? group_thread() : threadIdx.x) / 8; }
  static LEANOPS_INLINE int vec() { return threadIdx.x % 8; }

  uint32_t row_bytes_;
  const char* corner_;
  int columns_left_, rows_left_;
  Range rows_;
};

/// Every load that the block has started has then arrived, and every thread is done with what it read before.
LEANOPS_INLINE void finish_loads() {
  asm volatile("cp.async.wait_all;" ::: "memory");
#if LEANOPS_HOPPER
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
  __syncthreads();
}

/// Four 8 x 8 matrices out of the 16 x 16 at this corner of a panel: down and then across, or the other way.
template <bool kDownFirst, bool kTransposed>
LEANOPS_INLINE void load_matrices(uint32_t* to, uint32_t panel, int first_row, int first_vec) {
  const int row = kDownFirst ? lane() % 16 : lane() % 8 + lane() / 16 * 8,
            vec = kDownFirst ? lane() / 16 : lane() / 8 % 2;
  const uint32_t from = panel + first_row * kRowBytes + place_of(row, first_vec + vec);
  if (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from));
  }
}

/// Writes a group's tile, with each of a thread's two rows times its factor. It goes by way of `spare`, a tile in
/// shared memory that nothing reads any more, so that the stores are whole rows.
template <class T, int kPanels>
LEANOPS_INLINE void store_tile(const Matrix& to, int first_row, const Accumulator (&values)[kPanels],
                               const float (&factors)[2], char* spare) {
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
    for (int i = 0; i < kAccumulatorSize; i += 2) {
      const float factor = factors[half_of(i)];
      *reinterpret_cast<uint32_t*>(spare + panel * kPanelBytes + place_of(own_row(half_of(i)), i / 4) +
                                   lane() % 4 * 4) =
          rounded_pair<T>(values[panel][i] * factor, values[panel][i + 1] * factor);
    }
  }
  __syncwarp();
#pragma unroll
  for (int done = 0; done < kWarpRows; done += 4) {
    const int row = warp() * kWarpRows + done + lane() / 8, vec = lane() % 8;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int column = panel * kTile + vec * kVecSize;
      if (!to.rows.has(first_row + row) || column >= to.columns) continue;
      *reinterpret_cast<uint4*>(to.data + uint64_t{to.stride} * static_cast<uint32_t>(first_row + row) + column) =
          *reinterpret_cast<const uint4*>(spare + panel * kPanelBytes + place_of(row, vec));
    }
  }
}

}  // namespace leanops::cuda::attention
