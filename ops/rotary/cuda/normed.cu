// Neighbouring lanes of a warp, a thread group, share a head. A thread group keeps to a few heads of query or of key
// and runs down the tokens, so that its sums for the weight's gradient stay in registers.

#include "ops/cuda/overlap.cuh"
#include "ops/cuda/partial_sums.cuh"
#include "ops/math/norm.h"
#include "ops/rotary/cuda/two_vecs.cuh"

namespace leanops::cuda {
namespace {

constexpr int kNormedThreads = 128, kThreadChannels = 2 * kVecSize;

/// Three blocks leave a thread 168 registers. More waves of them would leave more partial sums.
constexpr int kNormedBlocks = 3, kNormedWaves = 2;

/// The heads of a slot, which a thread loads before it waits for one.
template <class A, bool kBackward>
constexpr int kSlotHeads = (A::kIs16Bit ? 4 : 2) / (kBackward ? 2 : 1);

using Values = math::Pairs<Vec<float>>;
using AnyVecs = TwoVecs<Vectorized<Access::kMixed>>;

/// Thread groups run through the slots of query and key, and then through the first `token_step` tokens.
struct NormedGrid {
  int lanes;  // of a thread group
  int64_t query_slots, tokens, token_step;
  Divisor slots, length;
  float* partial_sums;
};

LEANOPS_INLINE Values times(const Values& a, const Values& b) {
  return {a.first * b.first, a.second * b.second};
}

LEANOPS_INLINE Values times(const Values& a, float factor) {
  return times(a, {Vec<float>(factor), Vec<float>(factor)});
}

/// Returns the dot product over a whole head. The thread group's lanes are `members`.
LEANOPS_INLINE float head_dot(const Values& a, const Values& b, int lanes, uint32_t members) {
  float sum = a.first.dot(b.first) + a.second.dot(b.second);
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance < lanes) sum += __shfl_xor_sync(members, sum, distance);
  }
  return sum;
}

/// Adds up the block's `sums` for each weight, in a fixed order.
LEANOPS_INLINE void write_partial_sums(const NormedRotaryArgs& args, const NormedGrid& grid, const Values& sums,
                                       int side, const Channels& channels) {
  __shared__ alignas(16) float of_groups[kNormedThreads * kThreadChannels];
  __shared__ int sides[kNormedThreads];
  const Buffer shared{of_groups, DType::kFloat32};
  const int width = static_cast<int>(args.width), group = static_cast<int>(threadIdx.x) / grid.lanes;
  TwoVecs<Vectorized<Access::kFloat32>> mine;
  mine.assign(shared, sums, args.interleaved);
  mine.store(shared, int64_t{group} * width, channels);
  if (threadIdx.x % grid.lanes == 0) sides[group] = side;
  __syncthreads();
  for (int channel = static_cast<int>(threadIdx.x); channel < width; channel += kNormedThreads) {
    float of_query = 0, of_key = 0;
    for (int each = 0; each < kNormedThreads / grid.lanes; ++each) {
      (sides[each] == 0 ? of_query : of_key) += of_groups[each * width + channel];
    }
    float* row = grid.partial_sums + int64_t{blockIdx.x} * 2 * width;
    row[channel] = of_query;
    row[width + channel] = of_key;
  }
}

template <class A, bool kBackward>
__global__ void __launch_bounds__(kNormedThreads, kNormedBlocks)
    normed_rotary_kernel(const __grid_constant__ NormedRotaryArgs args, const __grid_constant__ NormedGrid grid) {
  constexpr int kHeads = kSlotHeads<A, kBackward>;
  const int lane = static_cast<int>(threadIdx.x) % grid.lanes, width = static_cast<int>(args.width);
  const uint32_t members = kAllLanes >> (kWarp - grid.lanes) << (threadIdx.x % kWarp - lane);
  int64_t token = int64_t{blockIdx.x} * (kNormedThreads / grid.lanes) + threadIdx.x / grid.lanes;
  const int64_t slot = take_digit(token, grid.slots);
  if (token >= grid.token_step) token = grid.tokens;
  const int side = slot >= grid.query_slots;
  const int64_t first_head = (slot - side * grid.query_slots) * kHeads;
  const int64_t heads = (side == 0 ? args.query_heads : args.key_heads) - first_head;
  const Channels channels{int64_t{lane} * kVecSize, width / 2 + lane * kVecSize, kVecSize, kVecSize};
  const HeadRows &in = args.in[side], &grad = args.grad[side], &out = args.out[side];
  const auto for_each_head = [&](const auto& body) {
#pragma unroll
    for (int k = 0; k < kHeads; ++k) {
      if (k == 0 || k < heads) body(k);
    }
  };

  wait_for_earlier_kernels();
  AnyVecs weight;
  weight.load(args.weights[side], 0, channels);
  Values scale = weight.pairs(args.weights[side], args.interleaved), sums{Vec<float>(0), Vec<float>(0)};
  scale = {scale.first + Vec<float>(args.weight_offset), scale.second + Vec<float>(args.weight_offset)};
  const float inverse_width = 1 / static_cast<float>(width);
#pragma unroll 1
  for (; token < grid.tokens; token += grid.token_step) {
    int64_t batch = token;
    const int64_t position = take_digit(batch, grid.length);
    TwoVecs<A> raw[kHeads], raw_grad[kHeads];
    for_each_head([&](int k) {
      raw[k].load(in.buffer, row_at(in, batch, first_head + k, position), channels);
      if (kBackward) raw_grad[k].load(grad.buffer, row_at(grad, batch, first_head + k, position), channels);
    });
    AnyVecs raw_cos, raw_sin;
    raw_cos.load(args.cos.buffer, row_at(args.cos, batch, 0, position), channels);
    raw_sin.load(args.sin.buffer, row_at(args.sin, batch, 0, position), channels);
    const Values cos = raw_cos.pairs(args.cos.buffer, args.interleaved);
    const Values sin = raw_sin.pairs(args.sin.buffer, args.interleaved);
    for_each_head([&](int k) {
      const Values x = raw[k].pairs(in.buffer, args.interleaved);
      const float squares = head_dot(x, x, grid.lanes, members);
      const float rstd = math::spread_of(0.F, squares, static_cast<float>(width), inverse_width, args.eps).rstd;
      const Values unit = times(x, rstd);
      if constexpr (kBackward) {
        const Values back = math::apply_rope<typename A::Math>(raw_grad[k].pairs(grad.buffer, args.interleaved), cos,
                                                               math::transposed_sines(sin));
        const Values scaled = times(back, scale), terms = times(back, unit);
        sums = {sums.first + terms.first, sums.second + terms.second};
        const Vec<float> mean(head_dot(scaled, unit, grid.lanes, members) * inverse_width), zero(0), factor(rstd);
        raw[k].assign(out.buffer,
                      {math::norm_gradient(scaled.first, unit.first, zero, mean, factor),
                       math::norm_gradient(scaled.second, unit.second, zero, mean, factor)},
                      args.interleaved);
      } else {
        raw[k].assign(out.buffer, math::apply_rope<typename A::Math>(times(unit, scale), cos, sin), args.interleaved);
      }
      raw[k].store(out.buffer, row_at(out, batch, first_head + k, position), channels);
    });
  }
  if constexpr (kBackward) {
    release_finish();
    if (grid.partial_sums) write_partial_sums(args, grid, sums, side, channels);
  }
}

template <class A, bool kBackward>
void launch_as(const NormedRotaryArgs& args, const Launch& launch) {
  constexpr int kHeads = kSlotHeads<A, kBackward>;
  const int lanes = static_cast<int>(args.width) / kThreadChannels, groups = kNormedThreads / lanes;
  const int64_t query_slots = divide_up(args.query_heads, kHeads),
                slots = query_slots + divide_up(args.key_heads, kHeads);
  const int64_t tokens = args.batch * args.length;
  const int64_t most_groups = int64_t{launch.device.multiProcessorCount} * kNormedBlocks * kNormedWaves * groups;
  const int64_t token_step = std::clamp<int64_t>(most_groups / slots, 1, tokens),
                blocks = divide_up(token_step * slots, groups);
  const bool sums = args.grad_weights[0].data != nullptr;
  auto* partial_sums = static_cast<float*>(sums ? launch.scratch(blocks * 2 * args.width * sizeof(float)) : nullptr);
  const NormedGrid grid{lanes, query_slots, tokens, token_step, Divisor(slots), Divisor(args.length), partial_sums};
  launch_overlapped(normed_rotary_kernel<A, kBackward>, blocks, kNormedThreads, 0, launch, args, grid);
  if (sums)
    launch_finish({partial_sums, blocks, args.width, 1, 2, {args.grad_weights[0], args.grad_weights[1]}}, launch);
}

template <class A>
void launch_either(const NormedRotaryArgs& args, const Launch& launch) {
  args.transposed ? launch_as<A, true>(args, launch) : launch_as<A, false>(args, launch);
}

}  // namespace

void launch_normed_rotary(const NormedRotaryArgs& args, const Launch& launch) {
  if (launch.access == Access::kFloat16) return launch_either<Vectorized<Access::kFloat16>>(args, launch);
  if (launch.access == Access::kBFloat16) return launch_either<Vectorized<Access::kBFloat16>>(args, launch);
  launch_either<Vectorized<Access::kFloat32>>(args, launch);
}

}  // namespace leanops::cuda
