// The epilogue's costly 16-bit forms are bound by their instructions. The commonest layout has a kernel of its own,
// with 32-bit positions and no walks, which takes a sixth fewer.

#include <numeric>

#include "ops/cuda/epilogue.cuh"
#include "ops/cuda/overlap.cuh"
#include "ops/cuda/partial_sums.cuh"

namespace leanops::cuda {
namespace {

constexpr int kWarpColumns = kWarp * kVecSize;
constexpr int kThreadsPerMultiprocessor = 1024;
constexpr int kRowsPerThread = 8;  // fewer get more bandwidth, and more spread the cost of the bias and the sums

template <Form kForm>
constexpr int kWarps = kForm == Form::kActivation ? 4 : 8;

/// Flat positions seen as rows of whole warp tiles. A block takes a band of rows in one warp tile. All sizes are in
/// vectors.
struct DenseTiling {
  uint32_t width, band, size;
  uint32_t first_block;  // of the mask
  float* partial;        // [bands][columns], in backward
};

/// The masks of `kVecs` Philox blocks, `stride` apart.
template <int kVecs>
LEANOPS_INLINE void mask_blocks(const MaskArgs& mask, uint32_t first, uint32_t stride, uint32_t (&kept)[kVecs]) {
  Verdicts verdicts;
  const math::Key key = key_of(mask);
#pragma unroll
  for (int k = 0; k < kVecs; ++k) kept[k] = verdicts.bits(mask, key, first + k * stride);
  if (!verdicts.tied()) return;
  uint32_t bits = 0;
#pragma unroll 1
  for (int k = 0; k < kVecs; ++k)
    bits |= math::exact_keep_bits({key_of(mask), mask.rule.threshold}, first + k * stride) << 8 * k;
#pragma unroll
  for (int k = 0; k < kVecs; ++k) kept[k] = bits >> 8 * k;
}

template <class A, Form kForm>
__global__ void __launch_bounds__(kWarps<kForm>* kWarp, kThreadsPerMultiprocessor / kWarps<kForm> / kWarp)
    dense_epilogue_kernel(const __grid_constant__ EpilogueArgs args, const __grid_constant__ DenseTiling tiling) {
  constexpr int kVecs = kVecsInFlight<A, kForm>;
  wait_for_earlier_kernels();
  const uint32_t column = blockIdx.x * kWarp + threadIdx.x, top = blockIdx.y * tiling.band;
  const uint32_t end = min(top + tiling.band, tiling.size);
  Vec<float> bias(-0.0), sums(0);
  if (kForm != Form::kLinear && args.stages.bias)
    bias =
        read<Vectorized<Access::kMixed>>(args.bias.buffer, locate(args.bias.walk, column * kVecSize).offset, kVecSize);

  Batch<A, kForm>::with_activation(args.stages.activation, [&](auto activation) {
    for (uint32_t next = top + threadIdx.y * kVecs * tiling.width + column; next < end;
         next += kWarps<kForm> * kVecs * tiling.width) {
      // A vector past the end stays zero, and adds nothing to the sums.
      EpilogueVec<A, kForm> vecs[kVecs]{};
      uint32_t kept[kVecs];
#pragma unroll
      for (int k = 0; k < kVecs; ++k) {
        const uint32_t vec = next + k * tiling.width;
        if (k == 0 || vec < end) vecs[k].load(args, int64_t{vec} * kVecSize, kVecSize);
        kept[k] = ~0U;
      }
      if (args.stages.dropout) mask_blocks(args.mask, tiling.first_block + next, tiling.width, kept);
#pragma unroll
      for (int k = 0; k < kVecs; ++k) {
        const uint32_t vec = next + k * tiling.width;
        const Vec<float> values = vecs[k].evaluate(args, activation, bias, kept[k]);
        typename A::Raw rounded = A::round(args.out, values);
        A::forget(rounded);  // or the maths would move behind a branch
        if (k == 0 || vec < end) A::store(args.out, int64_t{vec} * kVecSize, kVecSize, rounded);
        sums = sums + values;
      }
    }
  });
  if constexpr (kForm != Form::kActivation) {
    release_finish();
    static_assert(kWarps<kForm> == kVecSize);
    tiling.partial[(int64_t{blockIdx.y} * gridDim.x + blockIdx.x) * kWarpColumns + threadIdx.y * kWarp + threadIdx.x] =
        column_sum(sums);
  }
}

template <class A, Form kForm>
void launch_as(const EpilogueArgs& args, Buffer sums, int64_t channels, int64_t width, const Launch& launch) {
  constexpr int kBatchRows = kWarps<kForm> * kVecsInFlight<A, kForm>;
  const int64_t across = width / kWarpColumns, rows = divide_up(args.numel, width);
  // Bands shrink until they fill their last wave. Too many would keep the finishing kernel long.
  const int64_t wave = launch.device.multiProcessorCount * (kThreadsPerMultiprocessor / kWarps<kForm> / kWarp);
  const int64_t waves = divide_up(across * divide_up(rows, kWarps<kForm> * kRowsPerThread), wave);
  const int64_t most_bands = std::clamp<int64_t>(waves * wave / across, 1, sums.data ? 1024 : UINT16_MAX);
  const int64_t band = divide_up(rows, most_bands * kBatchRows) * kBatchRows;
  const dim3 grid(across, divide_up(rows, band));
  const auto vecs = [](int64_t elements) { return static_cast<uint32_t>(elements / kVecSize); };
  const DenseTiling tiling{vecs(width), vecs(band * width), vecs(args.numel), vecs(args.mask.walk.start),
                           sums.data ? static_cast<float*>(launch.scratch(grid.y * width * sizeof(float))) : nullptr};
  launch_overlapped(dense_epilogue_kernel<A, kForm>, grid, dim3(kWarp, kWarps<kForm>), 0, launch, args, tiling);
  if (sums.data) launch_finish({tiling.partial, grid.y * (width / channels), channels, 1, 1, {sums}}, launch);
}

}  // namespace

bool try_dense_epilogue(Direction direction, const EpilogueArgs& args, Buffer sums, int64_t channels,
                        const Launch& launch) {
  constexpr int64_t kMostPositions = int64_t{1} << 33, kWidest = 1 << 20;
  const Form form = form_of(direction, args.stages);
  const bool is_costly = form == Form::kActivation || sums.data;
  const bool is_16_bit = launch.access == Access::kFloat16 || launch.access == Access::kBFloat16;
  if (!is_costly || !is_16_bit || !args.out.data || args.numel > kMostPositions) return false;
  const auto& mask = args.mask.walk;
  if (args.stages.dropout &&
      (mask.kind != WalkKind::kDense || mask.start % kVecSize != 0 || mask.start > kMostPositions))
    return false;
  const bool reads_bias = args.stages.bias && form != Form::kLinear;
  if (reads_bias && !args.bias.vectorized) return false;
  // Rows are laid side by side until they are whole warp tiles.
  const int64_t period = std::lcm(channels, reads_bias ? args.bias.walk.period() : 1);
  const int64_t width = std::lcm<int64_t>(period, kWarpColumns);
  if (width > std::clamp<int64_t>(period, 64 * kWarpColumns, kWidest)) return false;

  const auto launch_for = [&](auto access) {
    using A = decltype(access);
    const auto launcher = form == Form::kActivation ? launch_as<A, Form::kActivation>
                          : form == Form::kBackward ? launch_as<A, Form::kBackward>
                                                    : launch_as<A, Form::kLinear>;
    launcher(args, sums, channels, width, launch);
  };
  if (launch.access == Access::kFloat16) {
    launch_for(Vectorized<Access::kFloat16>{});
  } else {
    launch_for(Vectorized<Access::kBFloat16>{});
  }
  return true;
}

}  // namespace leanops::cuda
