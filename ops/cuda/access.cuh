#pragma once

// The ways to move a vector between memory and registers. `load` gives Raw bits and `upcast` converts them, so that a
// kernel can start all of its loads before it waits for any; `round` and `store` are the way back.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "ops/cuda/vec.cuh"

namespace leanops::cuda {

LEANOPS_INLINE int bytes_of(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

LEANOPS_INLINE char* address_of(void* data, DType dtype, int64_t offset) {
  return static_cast<char*>(data) + offset * bytes_of(dtype);
}

LEANOPS_INLINE void store_element(const Buffer& to, int64_t offset, double value) {
  if (to.dtype == DType::kFloat64) {
    static_cast<double*>(to.data)[offset] = value;
  } else if (to.dtype == DType::kFloat32) {
    static_cast<float*>(to.data)[offset] = static_cast<float>(value);
  } else if (to.dtype == DType::kFloat16) {
    static_cast<__half*>(to.data)[offset] = static_cast<float>(value);
  } else {
    static_cast<__nv_bfloat16*>(to.data)[offset] = static_cast<float>(value);
  }
}

/// Moves whole, aligned vectors by 16-byte loads and stores. Their dtype is fixed if `kAccess` names one.
template <Access kAccess>
struct Vectorized {
  using Compute = float;
  using Math = VecMath<kAccess>;
  static constexpr bool kVectorized = true;
  static constexpr bool kRegular = kAccess != Access::kIrregular;
  static constexpr bool kIs16Bit = Math::kHalfOutput;

  struct Raw {
    uint4 front, back;  // a 16-bit dtype uses only the front
  };

  static LEANOPS_INLINE DType dtype_of(const Buffer& buffer) {
    return kAccess >= Access::kMixed ? buffer.dtype : static_cast<DType>(kAccess);
  }

  static LEANOPS_INLINE uint4* quad_at(const Buffer& buffer, int64_t offset) {
    return reinterpret_cast<uint4*>(static_cast<char*>(buffer.data) +
                                    offset * (dtype_of(buffer) == DType::kFloat32 ? 4 : 2));
  }

  static LEANOPS_INLINE Raw load(const Buffer& from, int64_t offset, int /*count*/) {
    const uint4* quad = quad_at(from, offset);
    Raw raw{quad[0]};
    if (dtype_of(from) == DType::kFloat32) raw.back = quad[1];
    return raw;
  }

  static LEANOPS_INLINE void store(const Buffer& to, int64_t offset, int /*count*/, const Raw& raw) {
    uint4* quad = quad_at(to, offset);
    quad[0] = raw.front;
    if (dtype_of(to) == DType::kFloat32) quad[1] = raw.back;
  }

  static LEANOPS_INLINE Vec<float> upcast(const Buffer& from, const Raw& raw) {
    const uint32_t words[] = {raw.front.x, raw.front.y, raw.front.z, raw.front.w,
                              raw.back.x,  raw.back.y,  raw.back.z,  raw.back.w};
    if (dtype_of(from) == DType::kFloat32) return Vec<float>::from([&](int j) { return __uint_as_float(words[j]); });
    if (dtype_of(from) == DType::kBFloat16) {
      return Vec<float>::from(
          [&](int j) { return __uint_as_float(j % 2 ? words[j / 2] & 0xFFFF0000U : words[j / 2] << 16); });
    }
    return Vec<float>::from([&](int j) { return __half2float(__ushort_as_half(words[j / 2] >> 16 * (j % 2))); });
  }

  /// Has the compiler upcast these bits again at their next use, rather than hold twice the registers until then.
  static LEANOPS_INLINE void forget(Raw& raw) {
    asm volatile("" : "+r"(raw.front.x), "+r"(raw.front.y), "+r"(raw.front.z), "+r"(raw.front.w));
  }

  static LEANOPS_INLINE Raw round(const Buffer& to, const Vec<float>& v) {
    const auto bits = [](auto pair) { return *reinterpret_cast<uint32_t*>(&pair); };
    const auto quad = [](auto word) { return make_uint4(word(0), word(1), word(2), word(3)); };
    if (dtype_of(to) == DType::kFloat32) {
      return {quad([&](int w) { return __float_as_uint(v[w]); }),
              quad([&](int w) { return __float_as_uint(v[4 + w]); })};
    }
    if (dtype_of(to) == DType::kBFloat16)
      return {quad([&](int w) { return bits(__floats2bfloat162_rn(v[2 * w], v[2 * w + 1])); })};
    return {quad([&](int w) { return bits(__floats2half2_rn(v[2 * w], v[2 * w + 1])); })};
  }
};

/// Vectors of any length, alignment and dtype up to T, one element at a time. The L1 cache joins the loads up again.
template <class T>
struct Scattered {
  using Compute = T;
  using Math = VecMath<Access::kScattered>;
  static constexpr bool kVectorized = false;
  static constexpr bool kRegular = false;
  static constexpr bool kIs16Bit = false;
  static constexpr bool kDouble = sizeof(T) == 8;

  using Bits = std::conditional_t<kDouble, uint64_t, uint32_t>;
  using Raw = Vec<Bits>;

  static LEANOPS_INLINE DType dtype_of(const Buffer& buffer) { return buffer.dtype; }

  static LEANOPS_INLINE Bits load_element(const Buffer& from, int64_t offset) {
    if (kDouble && from.dtype == DType::kFloat64) return static_cast<const Bits*>(from.data)[offset];
    if (from.dtype == DType::kFloat32) return static_cast<const uint32_t*>(from.data)[offset];
    return static_cast<const uint16_t*>(from.data)[offset];
  }

  static LEANOPS_INLINE Raw load(const Buffer& from, int64_t offset, int count, int64_t stride = 1) {
    const auto elements = [&](const auto* first) {
      return Raw::from([&](int j) { return j < count ? static_cast<Bits>(first[offset + j * stride]) : Bits(0); });
    };
    if (kDouble && from.dtype == DType::kFloat64) return elements(static_cast<const Bits*>(from.data));
    if (from.dtype == DType::kFloat32) return elements(static_cast<const uint32_t*>(from.data));
    return elements(static_cast<const uint16_t*>(from.data));
  }

  static LEANOPS_INLINE void store(const Buffer& to, int64_t offset, int count, const Raw& raw) {
    if (kDouble && to.dtype == DType::kFloat64) return store_as(static_cast<Bits*>(to.data) + offset, count, raw);
    if (to.dtype == DType::kFloat32) return store_as(static_cast<uint32_t*>(to.data) + offset, count, raw);
    store_as(static_cast<uint16_t*>(to.data) + offset, count, raw);
  }

  static LEANOPS_INLINE Vec<T> upcast(const Buffer& from, const Raw& raw) {
    if (kDouble && from.dtype == DType::kFloat64)
      return Vec<T>::from([&](int j) { return __longlong_as_double(raw[j]); });
    if (from.dtype == DType::kFloat16)
      return Vec<T>::from([&](int j) { return __half2float(__ushort_as_half(raw[j])); });
    const int shift = from.dtype == DType::kBFloat16 ? 16 : 0;
    return Vec<T>::from([&](int j) { return __uint_as_float(raw[j] << shift); });
  }

  static LEANOPS_INLINE void forget(Raw& /*raw*/) {}

  static LEANOPS_INLINE Raw round(const Buffer& to, const Vec<T>& v) {
    if (kDouble && to.dtype == DType::kFloat64) return Raw::from([&](int j) { return __double_as_longlong(v[j]); });
    if (to.dtype == DType::kFloat32) return Raw::from([&](int j) { return __float_as_uint(v[j]); });
    if (to.dtype == DType::kFloat16) return Raw::from([&](int j) { return __half_as_ushort(__float2half_rn(v[j])); });
    return Raw::from([&](int j) { return __bfloat16_as_ushort(__float2bfloat16_rn(v[j])); });
  }

 private:
  /// Nothing joins stores up, so they go 16 bytes at a time where they can.
  template <class Element>
  static LEANOPS_INLINE void store_as(Element* to, int count, const Raw& raw) {
    struct alignas(16) Aligned {
      Element elements[kVecSize];
    } aligned;
#pragma unroll
    for (int j = 0; j < kVecSize; ++j) aligned.elements[j] = static_cast<Element>(raw[j]);
    if (count == kVecSize && reinterpret_cast<uintptr_t>(to) % 16 == 0) {
      *reinterpret_cast<Aligned*>(to) = aligned;
      return;
    }
#pragma unroll
    for (int j = 0; j < kVecSize; ++j) {
      if (j < count) to[j] = aligned.elements[j];
    }
  }
};

/// How many of the `left` elements of a row are in its next vector.
template <class A>
LEANOPS_INLINE int vec_length(int64_t left) {
  return A::kVectorized || left >= kVecSize ? kVecSize : static_cast<int>(left);
}

template <class A>
LEANOPS_INLINE Vec<typename A::Compute> read(const Buffer& from, int64_t offset, int count) {
  return A::upcast(from, A::load(from, offset, count));
}

template <class A>
LEANOPS_INLINE void write(const Buffer& to, int64_t offset, int count, const Vec<typename A::Compute>& values) {
  A::store(to, offset, count, A::round(to, values));
}

/// Calls `body` with a value of the type that implements `access`.
template <class Irregular = Vectorized<Access::kIrregular>, class Body>
void with_access(Access access, const Body& body) {
  switch (access) {
    case Access::kFloat16:
      return body(Vectorized<Access::kFloat16>{});
    case Access::kBFloat16:
      return body(Vectorized<Access::kBFloat16>{});
    case Access::kFloat32:
      return body(Vectorized<Access::kFloat32>{});
    case Access::kMixed:
      return body(Vectorized<Access::kMixed>{});
    case Access::kIrregular:
      return body(Irregular{});
    case Access::kScattered:
      return body(Scattered<float>{});
    case Access::kScatteredDouble:
      return body(Scattered<double>{});
  }
}

}  // namespace leanops::cuda
