#include "ops/cuda/overlap.cuh"
#include "ops/rotary/cuda/two_vecs.cuh"

namespace leanops::cuda {
namespace {

constexpr int kRotaryThreads = 128;

/// The heads that a thread loads before it waits for one. They share its part of cos and sin.
template <class A>
constexpr int kRotaryHeads = A::kVectorized ? 2 : 1;

/// Leaves a thread 80 registers for 16-bit heads, and 128 for wider ones.
template <class A>
constexpr int kRotaryBlocks = A::kIs16Bit      ? 6
                              : A::kVectorized ? 4
                                               : 1;

/// A stretch of channels, cut in two at `split`. A thread takes one vector from each part, at the same place in both.
struct Stretch {
  int64_t start, split, length;

  /// Keeps neighbours together.
  static Stretch cut_at_a_vec(int64_t start, int64_t length) {
    return {start, divide_up(length, 2 * kVecSize) * kVecSize, length};
  }
};

/// Threads run through a head's channels, then through the heads of query and key, and then through the tokens.
struct RotaryGrid {
  Stretch rotated, copied;
  int64_t rotated_vecs, threads;
  Divisor vecs, slots, length;  // a slot's heads lie `slots` apart
};

template <class A>
__global__ void __launch_bounds__(kRotaryThreads, kRotaryBlocks<A>)
    rotary_kernel(const __grid_constant__ RotaryArgs args, const __grid_constant__ RotaryGrid grid) {
  constexpr int kHeads = kRotaryHeads<A>;
  int64_t batch = int64_t{blockIdx.x} * kRotaryThreads + threadIdx.x;
  wait_for_earlier_kernels();
  if (batch >= grid.threads) return;
  const int64_t vec = take_digit(batch, grid.vecs), slot = take_digit(batch, grid.slots);
  const int64_t position = take_digit(batch, grid.length);

  const bool rotates = vec < grid.rotated_vecs;
  const Stretch& stretch = rotates ? grid.rotated : grid.copied;
  const int64_t column = (rotates ? vec : vec - grid.rotated_vecs) * kVecSize;
  const Channels channels{stretch.start + column, stretch.start + stretch.split + column,
                          vec_length<A>(min(stretch.split, stretch.length) - column),
                          vec_length<Scattered<float>>(stretch.length - stretch.split - column)};

  const auto row_of = [&](const HeadRows& rows, int64_t head) { return row_at(rows, batch, head, position); };
  const auto for_each_head = [&](const auto& body) {
#pragma unroll
    for (int k = 0; k < kHeads; ++k) {
      const int64_t head = slot + k * static_cast<int64_t>(grid.slots.value);
      const int side = head >= args.query_heads;
      if (head < args.query_heads + args.key_heads) body(k, side, head - side * args.query_heads);
    }
  };

  TwoVecs<A> x[kHeads];
  for_each_head(
      [&](int k, int side, int64_t head) { x[k].load(args.in[side].buffer, row_of(args.in[side], head), channels); });
  if (rotates) {
    TwoVecs<std::conditional_t<A::kVectorized, Vectorized<Access::kMixed>, A>> raw_cos, raw_sin;
    raw_cos.load(args.cos.buffer, row_of(args.cos, 0), channels);
    raw_sin.load(args.sin.buffer, row_of(args.sin, 0), channels);
    const auto cos = raw_cos.pairs(args.cos.buffer, args.interleaved);
    auto sin = raw_sin.pairs(args.sin.buffer, args.interleaved);
    if (args.transposed) sin = math::transposed_sines(sin);
    for_each_head([&](int k, int side, int64_t /*head*/) {
      const Buffer& buffer = args.in[side].buffer;
      x[k].assign(buffer, math::apply_rope<typename A::Math>(x[k].pairs(buffer, args.interleaved), cos, sin),
                  args.interleaved);
    });
  }
  for_each_head([&](int k, int side, int64_t head) {
    x[k].store(args.out[side].buffer, row_of(args.out[side], head), channels);
  });
}

}  // namespace

void launch_rotary(const RotaryArgs& args, const Launch& launch) {
  const Stretch rotated =
      args.interleaved ? Stretch::cut_at_a_vec(0, args.rotary_dim) : Stretch{0, args.rotary_dim / 2, args.rotary_dim};
  const Stretch copied = Stretch::cut_at_a_vec(args.rotary_dim, args.width - args.rotary_dim);
  const int64_t rotated_vecs = divide_up(rotated.split, kVecSize), vecs = rotated_vecs + copied.split / kVecSize;
  with_access<Scattered<float>>(launch.access, [&](auto access) {
    using A = decltype(access);
    const int64_t slots = divide_up(args.query_heads + args.key_heads, kRotaryHeads<A>);
    const int64_t threads = args.batch * args.length * slots * vecs;
    const RotaryGrid grid{rotated, copied, rotated_vecs, threads, Divisor(vecs), Divisor(slots), Divisor(args.length)};
    launch_overlapped(rotary_kernel<A>, divide_up(threads, kRotaryThreads), kRotaryThreads, 0, launch, args, grid);
  });
}

}  // namespace leanops::cuda
