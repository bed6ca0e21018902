#pragma once

// Eight values in the compute type, with the operations that ops/math needs.

#include "ops/cuda/launch.h"
#include "ops/math/activation.h"

namespace leanops::cuda {

template <class T>
struct Vec {
  using value_type = T;

  Vec() = default;
  LEANOPS_INLINE explicit Vec(T value) : Vec(from([value](int) { return value; })) {}

  template <class Lane>
  static LEANOPS_INLINE Vec from(const Lane& lane) {
    Vec vec;
#pragma unroll
    for (int j = 0; j < kVecSize; ++j) vec.lanes[j] = lane(j);
    return vec;
  }

  LEANOPS_INLINE T operator[](int j) const { return lanes[j]; }
  LEANOPS_INLINE Vec operator+(const Vec& b) const {
    return from([&](int j) { return lanes[j] + b[j]; });
  }
  LEANOPS_INLINE Vec operator-(const Vec& b) const {
    return from([&](int j) { return lanes[j] - b[j]; });
  }
  LEANOPS_INLINE Vec operator*(const Vec& b) const {
    return from([&](int j) { return lanes[j] * b[j]; });
  }

  /// Zeroes the lanes from `count` on.
  LEANOPS_INLINE Vec first(int count) const {
    return from([&](int j) { return j < count ? lanes[j] : T(0); });
  }

  LEANOPS_INLINE T sum() const {
    return ((lanes[0] + lanes[1]) + (lanes[2] + lanes[3])) + ((lanes[4] + lanes[5]) + (lanes[6] + lanes[7]));
  }

  LEANOPS_INLINE T dot(const Vec& b) const {
    T even = 0, odd = 0;
#pragma unroll
    for (int j = 0; j < kVecSize; j += 2) {
      even = ::fma(lanes[j], b[j], even);
      odd = ::fma(lanes[j + 1], b[j + 1], odd);
    }
    return even + odd;
  }

  T lanes[kVecSize];
};

LEANOPS_INLINE double power_of_two(double a) {
  return ::exp2(a);
}

// exp2f is this instruction too, plus three that keep denormal results.
LEANOPS_INLINE float power_of_two(float a) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}

/// With `kHalfOutput`, exp and division take the bare hardware approximations. Their error of a few float ulps is
/// thousands of times below the rounding to 16 bits.
template <Access kAccess>
struct VecMath {
  static constexpr bool kBFloat16Output = kAccess == Access::kBFloat16;
  static constexpr bool kHalfOutput = kBFloat16Output || kAccess == Access::kFloat16;

  template <class P>
  static LEANOPS_INLINE P abs(const P& a) {
    return P::from([&](int j) { return ::fabs(a[j]); });
  }
  template <class P>
  static LEANOPS_INLINE P erfc(const P& a) {
    return P::from([&](int j) { return ::erfc(a[j]); });
  }
  template <class P>
  static LEANOPS_INLINE P exp2(const P& a) {
    return P::from([&](int j) { return power_of_two(a[j]); });
  }
  template <class P>
  static LEANOPS_INLINE P exp(const P& a) {
    return P::from([&](int j) { return kHalfOutput ? power_of_two(a[j] * float{math::kLog2E}) : ::exp(a[j]); });
  }
  template <class P>
  static LEANOPS_INLINE P divide(const P& a, const P& b) {
    return P::from([&](int j) { return kHalfOutput ? a[j] * reciprocal(b[j]) : a[j] / b[j]; });
  }
  template <class P>
  static LEANOPS_INLINE P fma(const P& a, const P& b, const P& c) {
    return P::from([&](int j) { return ::fma(a[j], b[j], c[j]); });
  }
  template <class P>
  static LEANOPS_INLINE P if_positive(const P& z, const P& a, const P& b) {
    return P::from([&](int j) { return z[j] <= 0 ? b[j] : a[j]; });
  }

 private:
  static LEANOPS_INLINE float reciprocal(float a) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(a));
    return a;
  }
};

constexpr int kWarp = 32;
constexpr uint32_t kAllLanes = 0xFFFFFFFF;

/// Every lane gets the same bits.
template <class T>
LEANOPS_INLINE T warp_sum(T value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

}  // namespace leanops::cuda
