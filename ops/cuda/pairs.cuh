#pragma once

// Two 16-bit numbers in one word, as the tensor cores take them.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "ops/math/inline.h"

namespace leanops::cuda {

template <class T>
LEANOPS_INLINE uint32_t rounded_pair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return *reinterpret_cast<const uint32_t*>(&pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return *reinterpret_cast<const uint32_t*>(&pair);
  }
}

template <class T>
LEANOPS_INLINE float half_of_pair(uint32_t pair, int which) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half2float(__ushort_as_half(pair >> 16 * which));
  } else {
    return __uint_as_float(which ? pair & 0xFFFF0000U : pair << 16);
  }
}

}  // namespace leanops::cuda
