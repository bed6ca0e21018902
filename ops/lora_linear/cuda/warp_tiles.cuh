#pragma once

// A warp's MMAs on a *warp tile* of 32 x 32 elements of a wide matrix, which goes from device memory to the tensor
// cores with no stop in shared memory.
//
// Lane 4g + t holds vector t of rows g, g + 8, g + 16 and g + 24, so one Philox block masks each of its loads. Word j
// of one vector from every lane makes an 8 x 8 matrix as mma.sync wants it, whose column 2t + e is the warp tile's 8t +
// 2j + e. The adapters are read in vectors too, so both sides of a MMA agree on that order, and results come out as
// vectors.

#include "ops/cuda/mask.cuh"
#include "ops/cuda/pairs.cuh"
#include "ops/lora_linear/cuda/launch.h"

namespace leanops::cuda::lora {

constexpr int kWarpTile = 32, kGroupRows = 8, kWarpTileGroups = kWarpTile / kGroupRows, kVecWords = kVecSize / 2;

/// A warp has two warp tiles on the way at once, unless the ranks need the registers.
template <int kTiles>
constexpr int kTilesPerWarp = kTiles == 1 ? 2 : 1;

/// A word from each of several 8 x 8 matrices, which lie `kDown` by `kAcross`.
template <int kDown, int kAcross>
struct Fragments {
  uint32_t words[kDown][kAcross];
};

using WarpTile = Fragments<kWarpTileGroups, kVecWords>;
/// The 32 columns of an adapter that meet a warp tile, for `kTiles` times 16 ranks.
template <int kTiles>
using AdapterFragment = Fragments<2 * kTiles, kVecWords>;
/// The 32 rows of a thin matrix that meet a warp tile. Its columns are in their own order.
template <int kTiles>
using Thin = Fragments<kWarpTileGroups, 2 * kTiles>;

/// A lane's part of 16 x 8 sums: two neighbours in row g, and two in row g + 8.
using Sums = float[4];

LEANOPS_INLINE int lane_row() {
  return threadIdx.x % kWarp / 4;
}

LEANOPS_INLINE int lane_vec() {
  return threadIdx.x % 4;
}

// `has_kernels` keeps code for an older GPU from running.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define LEANOPS_AMPERE_ASM(...) __trap()
#else
#define LEANOPS_AMPERE_ASM(...) asm volatile(__VA_ARGS__)
#endif

#define LEANOPS_LORA_MMA(type)                                                                                      \
  LEANOPS_AMPERE_ASM("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                         \
                     ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(sums[0]),        \
                     "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), \
                     "r"(b1))

/// sums += a b. The quarters of `a` go down and then across.
template <class T>
LEANOPS_INLINE void mma(Sums& sums, uint4 a, uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, __half>) {
    LEANOPS_LORA_MMA("f16");
  } else {
    LEANOPS_LORA_MMA("bf16");
  }
}

/// The 16 x 16 matrix at this place, counted in such matrices.
template <int kDown, int kAcross>
LEANOPS_INLINE uint4 square_at(const Fragments<kDown, kAcross>& all, int down, int across) {
  const auto &upper = all.words[2 * down], &lower = all.words[2 * down + 1];
  return {upper[2 * across], lower[2 * across], upper[2 * across + 1], lower[2 * across + 1]};
}

template <int kDown, int kAcross>
LEANOPS_INLINE Fragments<kAcross, kDown> transposed(const Fragments<kDown, kAcross>& from) {
  Fragments<kAcross, kDown> to{};
#pragma unroll
  for (int i = 0; i < kDown * kAcross; ++i) {
    LEANOPS_AMPERE_ASM("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(to.words[i % kAcross][i / kAcross]) : "r"(
        from.words[i / kAcross][i % kAcross]));
  }
  return to;
}

/// A wide matrix, or a rounded adapter. What lies outside it, and all of a null one, reads as zeros.
class Wide {
 public:
  LEANOPS_INLINE Wide(const void* data, int64_t rows, int columns, int64_t pitch)
      : data_(static_cast<uint16_t*>(const_cast<void*>(data))),
        rows_(data ? rows : 0),
        pitch_(pitch),
        columns_(columns) {}

  template <int kGroups = kWarpTileGroups>
  LEANOPS_INLINE Fragments<kGroups, kVecWords> load(int64_t top, int left) const {
    Fragments<kGroups, kVecWords> vecs{};
    for_each_vec<kGroups>(top, left, [&](int group, const uint4* place) {
      uint32_t* to = vecs.words[group];
      // Being volatile, it starts before the mask is made. The other half of each line is a neighbour's next load.
      LEANOPS_AMPERE_ASM("ld.global.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]),
                         "=r"(to[3]) : "l"(place));
    });
    return vecs;
  }

  template <int kGroups>
  LEANOPS_INLINE void store(int64_t top, int left, const Fragments<kGroups, kVecWords>& vecs) const {
    for_each_vec<kGroups>(top, left, [&](int group, uint4* place) {
      const uint32_t* from = vecs.words[group];
      *place = {from[0], from[1], from[2], from[3]};
    });
  }

 private:
  template <int kGroups, class Body>
  LEANOPS_INLINE void for_each_vec(int64_t top, int left, const Body& body) const {
    const int64_t row = top + lane_row();
    const int column = left + lane_vec() * kVecSize;
    const int rows_left = column < columns_ ? static_cast<int>(min(rows_ - row, int64_t{kGroups * kGroupRows})) : 0;
    uint16_t* first = data_ + row * pitch_ + column;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (group * kGroupRows < rows_left) body(group, reinterpret_cast<uint4*>(first + group * kGroupRows * pitch_));
    }
  }

  uint16_t* data_;
  int64_t rows_, pitch_;
  int columns_;
};

template <int kTiles>
LEANOPS_INLINE Wide rounded_down(const void* adapters, const Sizes& sizes) {
  return {adapters, kTiles * kRankTile, sizes.in, sizes.in + sizes.out};
}

template <int kTiles>
LEANOPS_INLINE Wide rounded_up(const void* adapters, const Sizes& sizes) {
  return {static_cast<const uint16_t*>(adapters) + sizes.in, kTiles * kRankTile, sizes.out, sizes.in + sizes.out};
}

/// Rows from `rows` on read as zeros.
template <int kTiles>
LEANOPS_INLINE Thin<kTiles> load_thin(const void* matrix, int64_t rows, int64_t top) {
  constexpr int kRowWords = kTiles * kRankTile / 2;
  const uint32_t* first = static_cast<const uint32_t*>(matrix) + (top + lane_row()) * kRowWords + lane_vec();
  Thin<kTiles> thin;
#pragma unroll
  for (int group = 0; group < kWarpTileGroups; ++group) {
    const bool is_inside = top + lane_row() + group * kGroupRows < rows;
#pragma unroll
    for (int n = 0; n < 2 * kTiles; ++n) {
      thin.words[group][n] = is_inside ? first[group * kGroupRows * kRowWords + n * kVecWords] : 0;
    }
  }
  return thin;
}

/// Multiplies by 1 or 0, so that a dropped inf stays non-finite. The scale is left to the float32 sums.
class WarpTileMask {
 public:
  LEANOPS_INLINE WarpTileMask(const MaskArgs& mask, bool drops, int width, int64_t top, int left)
      : bits_(mask, drops, (top + lane_row()) * width + left + lane_vec() * kVecSize, int64_t{kGroupRows} * width) {}

  template <class T>
  LEANOPS_INLINE void apply(WarpTile& warp_tile) const {
    using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
    constexpr uint32_t kOne = std::is_same_v<T, __half> ? 0x3C00 : 0x3F80;
#pragma unroll
    for (int group = 0; group < kWarpTileGroups; ++group) {
      // Bits 2j and 2j + 1 of the mask become bit 2j of each half. kOne ends in enough zeros to shift it instead.
      const uint32_t spread = (bits_[group] & 0xFF) * 0x8001;
#pragma unroll
      for (int j = 0; j < kVecWords; ++j) {
        const uint32_t factors = (spread & kBothHalves << 2 * j) * (kOne >> 2 * j);
        Pair& pair = reinterpret_cast<Pair&>(warp_tile.words[group][j]);
        pair = __hmul2(pair, reinterpret_cast<const Pair&>(factors));
      }
    }
  }

 private:
  BatchMask<kWarpTileGroups> bits_;
};

/// Accumulates warp_tile fragment^T, for `kWarpTiles` warp tiles one below another.
template <class T, int kTiles, int kWarpTiles>
class RowSums {
 public:
  static constexpr int kBytes = kWarpTiles * kWarpTile * kTiles * kRankTile * sizeof(float);  // of each warp

  LEANOPS_INLINE void add(int which, const WarpTile& warp_tile, const AdapterFragment<kTiles>& fragment) {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
#pragma unroll
      for (int i = 0; i < 2 * kAcross; ++i) {
        const uint32_t* b = fragment.words[i % kAcross] + 2 * step;
        mma<T>(sums_[which * 2 * kAcross + i], square_at(warp_tile, i / kAcross, step), b[0], b[1]);
      }
    }
  }

  /// Leaves this warp's sums in the block's dynamic shared memory.
  LEANOPS_INLINE void share() const {
    float4* mine = shared() + threadIdx.x / kWarp * kCount * kWarp + threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < kCount; ++i) mine[i * kWarp] = {sums_[i][0], sums_[i][1], sums_[i][2], sums_[i][3]};
  }

  /// After a barrier, calls `take(row, rank, totals)` with the totals of that rank and the next over all warps.
  template <int kWarps, class Take>
  static LEANOPS_INLINE void gather(const Take& take) {
    constexpr int kPairs = kCount * kWarp * 2;
#pragma unroll
    for (int done = 0; done < kPairs; done += kWarps * kWarp) {
      const int pair = done + threadIdx.x;
      float2 totals{};
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        const float2 part = reinterpret_cast<const float2*>(shared())[warp * kPairs + pair];
        totals = {totals.x + part.x, totals.y + part.y};
      }
      const int i = pair / (2 * kWarp), lane = pair / 2 % kWarp;
      take((i / kAcross * 2 + pair % 2) * kGroupRows + lane / 4, i % kAcross * kGroupRows + lane % 4 * 2, totals);
    }
  }

 private:
  static constexpr int kAcross = 2 * kTiles, kCount = 2 * kWarpTiles * kAcross;

  static LEANOPS_INLINE float4* shared() {
    extern __shared__ float4 row_sums[];
    return row_sums;
  }

  Sums sums_[kCount]{};
};

/// Accumulates thin^T warp_tile, over the warp tiles of one column.
template <class T, int kTiles>
class ColumnSums {
 public:
  LEANOPS_INLINE void add(const Fragments<2 * kTiles, kWarpTileGroups>& thin_transposed, const WarpTile& warp_tile) {
    const Fragments<kVecWords, kWarpTileGroups> columns = transposed(warp_tile);
#pragma unroll
    for (int step = 0; step < 2; ++step) {
#pragma unroll
      for (int i = 0; i < kTiles * kVecWords; ++i) {
        const uint32_t* b = columns.words[i % kVecWords] + 2 * step;
        mma<T>(sums_[i], square_at(thin_transposed, i / kVecWords, step), b[0], b[1]);
      }
    }
  }

  /// Stores the sums to a matrix of [padded rank, width].
  LEANOPS_INLINE void store(float* to, int width, int left) const {
    const int column = left + lane_vec() * kVecSize;
    if (column >= width) return;
#pragma unroll
    for (int group = 0; group < 2 * kTiles; ++group) {
      auto* vec = reinterpret_cast<float4*>(to + int64_t{width} * (group * kGroupRows + lane_row()) + column);
      const Sums* parts = sums_ + group / 2 * kVecWords;
      const int e = group % 2 * 2;
      vec[0] = {parts[0][e], parts[0][e + 1], parts[1][e], parts[1][e + 1]};
      vec[1] = {parts[2][e], parts[2][e + 1], parts[3][e], parts[3][e + 1]};
    }
  }

 private:
  Sums sums_[kTiles * kVecWords]{};
};

/// Returns addend + factor thin fragment.
template <class T, int kTiles>
LEANOPS_INLINE WarpTile expanded(const Thin<kTiles>& thin, const Fragments<kVecWords, 2 * kTiles>& fragment_transposed,
                                 float factor, const WarpTile& addend) {
  WarpTile warp_tile;
#pragma unroll
  for (int i = 0; i < 2 * kVecWords; ++i) {
    const int down = i / kVecWords, j = i % kVecWords;
    Sums sums{};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const uint32_t* b = fragment_transposed.words[j] + 2 * tile;
      mma<T>(sums, square_at(thin, down, tile), b[0], b[1]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t pair = addend.words[2 * down + half][j];
      warp_tile.words[2 * down + half][j] = rounded_pair<T>(fmaf(sums[2 * half], factor, half_of_pair<T>(pair, 0)),
                                                            fmaf(sums[2 * half + 1], factor, half_of_pair<T>(pair, 1)));
    }
  }
  return warp_tile;
}

/// Calls `Kernels<T, kTiles>::run` for the adapters' dtype and padded rank.
template <template <class, int> class Kernels, class Pass>
void launch_for_sizes(const Together<Pass>& all, const Launch& launch) {
  const Sizes& sizes = all.each[0].sizes;
  const auto run = [&](auto element) {
    using T = decltype(element);
    const int tiles = sizes.padded_rank() / kRankTile;
    if (tiles == 1) return Kernels<T, 1>::run(all, launch);
    tiles == 2 ? Kernels<T, 2>::run(all, launch) : Kernels<T, kMostRank / kRankTile>::run(all, launch);
  };
  sizes.dtype == DType::kFloat16 ? run(__half()) : run(__nv_bfloat16());
}

}  // namespace leanops::cuda::lora
