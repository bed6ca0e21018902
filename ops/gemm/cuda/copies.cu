#include "ops/cuda/access.cuh"
#include "ops/cuda/walk.cuh"
#include "ops/gemm/cuda/launch.h"

namespace leanops::cuda {
namespace {

constexpr int kCopyThreads = 256, kCopyVecs = 2, kBlockVecs = kCopyThreads * kCopyVecs;

struct Share {
  PaddedCopy copy;
  Divisor row_vecs;
  unsigned end_block;
};

struct Shares {
  Share each[kCopiesInLaunch];
};

using Elements = Scattered<float>;

/// `left` elements of the row remain.
LEANOPS_INLINE Vec<float> read_vec(const Buffer& from, int64_t offset, int64_t left) {
  using Aligned = Vectorized<Access::kMixed>;
  const auto address = reinterpret_cast<uintptr_t>(address_of(from.data, from.dtype, offset));
  if (left >= kVecSize && address % 16 == 0) return read<Aligned>(from, offset, kVecSize);
  if (left <= kVecSize || from.dtype == DType::kFloat32)
    return read<Elements>(from, offset, vec_length<Elements>(left));
  // Words take half as many loads. At an odd place the first begins an element early, and the fifth ends one late.
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the address is rounded down.
  const auto* words = reinterpret_cast<const uint32_t*>(address & ~uintptr_t{3});
  const uint32_t shift = address % 4 * 8, loaded[] = {words[0], words[1], words[2], words[3], shift ? words[4] : 0};
  const auto word = [&](int w) { return __funnelshift_r(loaded[w], loaded[w + 1], shift); };
  return Aligned::upcast(from, {make_uint4(word(0), word(1), word(2), word(3))});
}

__global__ void __launch_bounds__(kCopyThreads) copies_kernel(const __grid_constant__ Shares shares) {
  int mine = 0;
  while (blockIdx.x >= shares.each[mine].end_block) ++mine;
  const PaddedCopy& copy = shares.each[mine].copy;
  const int64_t block = blockIdx.x - (mine > 0 ? shares.each[mine - 1].end_block : 0);

  Vec<float> values[kCopyVecs];
  int64_t rows[kCopyVecs], columns[kCopyVecs];
#pragma unroll
  for (int k = 0; k < kCopyVecs; ++k) {
    rows[k] = block * kBlockVecs + k * kCopyThreads + threadIdx.x;
    columns[k] = take_digit(rows[k], shares.each[mine].row_vecs) * kVecSize;
    const int64_t left = rows[k] < copy.from_rows ? max(copy.from_columns - columns[k], int64_t{0}) : 0;
    values[k] = read_vec(copy.from, rows[k] * copy.from_pitch + columns[k], left);
  }
#pragma unroll
  for (int k = 0; k < kCopyVecs; ++k) {
    if (rows[k] >= copy.rows) return;
    write<Elements>(copy.to, rows[k] * copy.columns + columns[k], vec_length<Elements>(copy.columns - columns[k]),
                    values[k]);
  }
}

}  // namespace

void launch_copies(const PaddedCopy* copies, int count, cudaStream_t stream) {
  Shares shares{};
  unsigned blocks = 0;
  for (int i = 0; i < count; ++i) {
    const int64_t row_vecs = divide_up(copies[i].columns, kVecSize);
    blocks += divide_up(copies[i].rows * row_vecs, kBlockVecs);
    shares.each[i] = {copies[i], Divisor(row_vecs), blocks};
  }
  copies_kernel<<<blocks, kCopyThreads, 0, stream>>>(shares);
}

}  // namespace leanops::cuda
