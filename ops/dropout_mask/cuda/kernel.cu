#include "ops/cuda/mask.cuh"
#include "ops/dropout_mask/cuda/launch.h"

namespace leanops::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    dropout_mask_kernel(bool* kept, int64_t keys, int64_t numel, Divisor vecs, const __grid_constant__ MaskArgs mask) {
  int64_t key = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t flat = take_digit(key, vecs) * kVecSize;
  if (key >= keys) return;
  const int count = vec_length<Scattered<float>>(numel - flat);
  const uint32_t bits = gather_bits(mask, flat, key);
  bool* out = kept + key * numel + flat;
  if (count == kVecSize && reinterpret_cast<uintptr_t>(out) % kVecSize == 0) {
    const auto as_bytes = [](uint32_t four_bits) { return (four_bits & 0xF) * 0x00204081 & 0x01010101; };
    *reinterpret_cast<uint2*>(out) = make_uint2(as_bytes(bits), as_bytes(bits >> 4));
  } else {
    for (int j = 0; j < count; ++j) out[j] = bits >> j & 1;
  }
}

}  // namespace

void launch_dropout_mask(bool* kept, int64_t keys, int64_t numel, const MaskArgs& mask, cudaStream_t stream) {
  const int64_t vecs = divide_up(numel, kVecSize);
  dropout_mask_kernel<<<divide_up(keys * vecs, kThreads), kThreads, 0, stream>>>(kept, keys, numel, Divisor(vecs),
                                                                                 mask);
}

}  // namespace leanops::cuda
