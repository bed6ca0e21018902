#include "ops/cuda/mask.cuh"
#include "ops/cuda/overlap.cuh"
#include "ops/gated/cuda/launch.h"
#include "ops/math/gated.h"

namespace leanops::cuda {
namespace {

constexpr int kGatedThreads = 128;

/// Vectors of each operand that a thread loads before it waits for one.
template <class A>
constexpr int kGatedVecs = A::kIs16Bit ? 2 : 1;

/// Leaves a thread 64 registers going forward and 80 going back.
template <class A, bool kBackward>
constexpr int kGatedBlocks = !A::kVectorized ? 1
                             : kBackward     ? 6
                                             : 8;

/// Aligned vectors of one dtype, with any strides between them. Three passes over memory leave time to locate each.
template <Access kAccess>
struct StridedVecs : Vectorized<kAccess> {
  static constexpr bool kRegular = false;
};

/// GELU's short fit rounds correctly only where nothing multiplies it.
template <class A>
struct GateMath : A::Math {
  static constexpr bool kBFloat16Output = false;
};

/// Flat positions seen as rows, which the outputs hold `pitch` apart. A thread takes a vector from each of a few rows.
struct GatedRows {
  Divisor vecs;
  int64_t width, pitch;
};

template <class A, bool kBackward>
__global__ void __launch_bounds__(kGatedThreads, kGatedBlocks<A, kBackward>)
    gated_kernel(const __grid_constant__ GatedArgs args, const __grid_constant__ GatedRows rows) {
  constexpr int kVecs = kGatedVecs<A>;
  int64_t band = int64_t{blockIdx.x} * kGatedThreads + threadIdx.x;
  const int64_t column = take_digit(band, rows.vecs) * kVecSize, start = band * kVecs * rows.width + column;
  wait_for_earlier_kernels();
  if (start >= args.numel) return;
  const auto for_each_vec = [&](const auto& body) {
#pragma unroll
    for (int k = 0; k < kVecs; ++k) {
      const int64_t flat = start + k * rows.width;
      if (k == 0 || flat < args.numel) body(k, flat, vec_length<A>(min(rows.width - column, args.numel - flat)));
    }
  };

  typename A::Raw grads[kVecs]{}, gates[kVecs]{}, ups[kVecs]{};
  for_each_vec([&](int k, int64_t flat, int count) {
    gates[k] = load_operand<A>(args.gate, flat, count);
    ups[k] = load_operand<A>(args.up, flat, count);
    if (kBackward) grads[k] = load_operand<A>(args.grad, flat, count);
  });
  const BatchMask<kVecs> kept(args.mask, args.drops, start, rows.width);
  for_each_vec([&](int k, int64_t /*flat*/, int count) {
    const auto gate = A::upcast(args.gate.buffer, gates[k]), up = A::upcast(args.up.buffer, ups[k]);
    const auto factor = factors<typename A::Compute>(args.mask, kept[k]);
    const int64_t offset = (band * kVecs + k) * rows.pitch + column;
    if constexpr (kBackward) {
      const auto gradients =
          math::gated_gradients<GateMath<A>>(args.activation, gate, up, factor, A::upcast(args.grad.buffer, grads[k]));
      if (args.first.data) write<A>(args.first, offset, count, gradients.gate);
      if (args.second.data) write<A>(args.second, offset, count, gradients.up);
    } else {
      write<A>(args.first, offset, count, math::gated<GateMath<A>>(args.activation, gate, up, factor));
    }
  });
}

template <class A>
void launch_gated_as(const GatedArgs& args, const Launch& launch) {
  const int64_t width = args.half_width ? args.half_width : kGatedThreads * kVecSize, vecs = divide_up(width, kVecSize);
  const GatedRows rows{Divisor(vecs), width, args.half_width ? 2 * width : width};
  const int64_t threads = divide_up(args.numel, kGatedVecs<A> * width) * vecs;
  const auto kernel = args.grad.buffer.data ? gated_kernel<A, true> : gated_kernel<A, false>;
  launch_overlapped(kernel, divide_up(threads, kGatedThreads), kGatedThreads, 0, launch, args, rows);
}

}  // namespace

void launch_gated(const GatedArgs& args, const Launch& launch) {
  if (launch.access == Access::kScatteredDouble) return launch_gated_as<Scattered<double>>(args, launch);
  const DType dtype = args.gate.buffer.dtype;
  bool is_uniform = launch.access != Access::kScattered;
  for (const Buffer& buffer : {args.first, args.second, args.grad.buffer, args.up.buffer}) {
    is_uniform &= !buffer.data || buffer.dtype == dtype;
  }
  if (!is_uniform) return launch_gated_as<Scattered<float>>(args, launch);
  if (dtype == DType::kFloat16) return launch_gated_as<StridedVecs<Access::kFloat16>>(args, launch);
  if (dtype == DType::kBFloat16) return launch_gated_as<StridedVecs<Access::kBFloat16>>(args, launch);
  launch_gated_as<StridedVecs<Access::kFloat32>>(args, launch);
}

}  // namespace leanops::cuda
