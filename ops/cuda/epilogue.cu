#include <numeric>

#include "ops/cuda/epilogue.cuh"
#include "ops/cuda/overlap.cuh"

namespace leanops::cuda {
namespace {

constexpr int kThreads = 128;

/// Leaves a thread 72 registers, and doubles as many as they need.
template <class A>
constexpr int kBlocksPerMultiprocessor = sizeof(typename A::Compute) == 4 ? 7 : 1;

/// Flat positions seen as rows, each a whole number of the bias's periods. A thread takes one vector from each row of a
/// band, so it loads its part of the bias once.
struct Bands {
  Divisor vecs;  // of a row
  int64_t width, size;
};

template <class A, Form kForm>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<A>)
    epilogue_kernel(const __grid_constant__ EpilogueArgs args, const __grid_constant__ Bands bands) {
  using Epilogue = EpilogueVec<A, kForm>;
  constexpr int kVecs = kVecsInFlight<A, kForm>;
  wait_for_earlier_kernels();
  int64_t band = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t column = take_digit(band, bands.vecs) * kVecSize;
  int64_t next = band * bands.size + column;
  const int64_t end = min((band + 1) * bands.size, args.numel);
  if (next >= end) return;
  const auto bias = Epilogue::bias_at(args, next, vec_length<A>(end - next));
  const auto bias_at = [&](int64_t flat, int count) {
    return A::kRegular || args.bias_repeats ? bias : Epilogue::bias_at(args, flat, count);
  };
  for (; next < end; next += kVecs * bands.width) {
    const Batch<A, kForm> batch(args, next, bands.width, end);
    batch.evaluate(args, bias_at, BatchMask<kVecs>(args.mask, args.stages.dropout, next, bands.width),
                   [&](const auto& values, int64_t flat, int count) { write<A>(args.out, flat, count, values); });
  }
}

struct Tiling {
  int64_t rows, columns, tiles;
  Divisor across, down;
};

/// A thread takes a tile of 8 x 8: it makes the mask a column at a time, and uses it a row at a time.
template <class A, Form kForm>
__global__ void __launch_bounds__(kThreads)
    crossed_epilogue_kernel(const __grid_constant__ EpilogueArgs args, const Tiling tiling) {
  using Epilogue = EpilogueVec<A, kForm>;
  int64_t tile = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (tile >= tiling.tiles) return;
  const int64_t left = take_digit(tile, tiling.across) * kVecSize, top = take_digit(tile, tiling.down) * kVecSize;
  const int64_t corner = (tile * tiling.rows + top) * tiling.columns + left;
  const int count = vec_length<A>(tiling.columns - left), rows = vec_length<Scattered<float>>(tiling.rows - top);

  const int64_t index_stride = args.mask.walk.axes[0].stride;
  uint64_t columns = 0;  // a byte for each, whose lowest bit belongs to the next row
  Place index{0, 0};
#pragma unroll 1
  for (int c = 0; c < count; ++c, --index.run, index.offset += index_stride) {
    if (index.run == 0) index = locate(args.mask.walk, corner + c);
    const uint64_t block = static_cast<uint64_t>(index.offset) / kVecSize;
    uint32_t bits = block_bits(args.mask, block);
    if (index.offset % kVecSize != 0) bits = run_across(bits, block_bits(args.mask, block + 1), index.offset);
    columns |= uint64_t{bits} << 8 * c;
  }

  constexpr int kVecs = kVecsInFlight<A, kForm>;
  const int64_t end = corner + (rows - 1) * tiling.columns + count;
#pragma unroll 1
  for (int64_t next = corner; next < end; next += kVecs * tiling.columns) {
    uint32_t kept[kVecs];
#pragma unroll
    for (int k = 0; k < kVecs; ++k, columns >>= 1) kept[k] = (columns & 0x0101010101010101) * 0x0102040810204080 >> 56;
    Batch<A, kForm>(args, next, tiling.columns, end)
        .evaluate(
            args, [&](int64_t flat, int) { return Epilogue::bias_at(args, flat, count); }, kept,
            [&](const auto& values, int64_t flat, int) { write<A>(args.out, flat, count, values); });
  }
}

template <Form kForm>
using FormTag = std::integral_constant<Form, kForm>;

/// Calls `body(access, form)` with the types that choose a kernel. Only the common case gets one for every form.
template <bool kEveryForm, class Body>
void with_kernel(Form form, Access access, const Body& body) {
  with_access(access, [&](auto a) {
    if constexpr (kEveryForm && decltype(a)::kRegular) {
      if (form == Form::kResidual) return body(a, FormTag<Form::kResidual>{});
      if (form == Form::kActivation) return body(a, FormTag<Form::kActivation>{});
    }
    if (form == Form::kLinear) return body(a, FormTag<Form::kLinear>{});
    if (form == Form::kBackward) return body(a, FormTag<Form::kBackward>{});
    body(a, FormTag<Form::kForward>{});
  });
}

/// Wide enough for a block's loads to be neighbours.
int64_t band_width(const EpilogueArgs& args) {
  const int64_t period =
      args.stages.bias && args.bias_repeats ? std::lcm<int64_t>(args.bias.walk.period(), kVecSize) : kVecSize;
  return divide_up(kThreads * kVecSize, period) * period;
}

/// Short threads get the most bandwidth. Those that are bound by their instructions spread their set-up over more rows,
/// if there is enough work to fill the GPU that way.
template <class A, Form kForm>
int64_t band_rows(const EpilogueArgs& args) {
  constexpr int64_t kEnough = 1 << 24;
  const bool is_busy = !A::kRegular || (A::kIs16Bit && kForm == Form::kActivation);
  if (is_busy && args.numel > kEnough) return 8;
  return A::kIs16Bit ? 4 : 2;
}

}  // namespace

void launch_epilogue(Direction direction, const EpilogueArgs& args, const Launch& launch) {
  if (try_dense_epilogue(direction, args, {}, 1, launch)) return;
  with_kernel<true>(form_of(direction, args.stages), launch.access, [&](auto access, auto form) {
    using A = decltype(access);
    constexpr Form kForm = decltype(form)::value;
    const int64_t width = band_width(args);
    const Bands bands{Divisor(width / kVecSize), width, band_rows<A, kForm>(args) * width};
    const int64_t threads = divide_up(args.numel, bands.size) * (width / kVecSize);
    launch_overlapped(epilogue_kernel<A, kForm>, divide_up(threads, kThreads), kThreads, 0, launch, args, bands);
  });
}

void launch_crossed_epilogue(Direction direction, const EpilogueArgs& args, int64_t rows, int64_t columns,
                             const Launch& launch) {
  const int64_t across = divide_up(columns, kVecSize), down = divide_up(rows, kVecSize);
  const Tiling tiling{rows, columns, args.numel / (rows * columns) * down * across, Divisor(across), Divisor(down)};
  with_kernel<false>(form_of(direction, args.stages), launch.access, [&](auto access, auto form) {
    crossed_epilogue_kernel<decltype(access), decltype(form)::value>
        <<<divide_up(tiling.tiles, kThreads), kThreads, 0, launch.stream>>>(args, tiling);
  });
}

}  // namespace leanops::cuda
