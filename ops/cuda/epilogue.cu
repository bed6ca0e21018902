#include "ops/cuda/epilogue.cuh"

#ifndef T_THREADS
#define T_THREADS 256
#endif
#ifndef T_BLOCKS
#define T_BLOCKS 4
#endif
#ifndef T_PACKS
#define T_PACKS 2
#endif

namespace leanops::cuda {
namespace {

constexpr int kThreads = T_THREADS;

/// Packs that a thread loads before it waits for one. 32 bytes a thread keep memory busy.
template <class A>
constexpr int kPacksInFlight = A::kNarrow ? T_PACKS : 1;

template <class A, Direction kDirection, Inputs kInputs>
__global__ void __launch_bounds__(kThreads, T_BLOCKS) epilogue_kernel(const __grid_constant__ EpilogueArgs args) {
  constexpr int kPacks = kPacksInFlight<A>;
  const int64_t start = (int64_t{blockIdx.x} * kPacks * kThreads + threadIdx.x) * kPack;
  EpiloguePack<A, kDirection, kInputs> packs[kPacks];
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    const int64_t flat = start + k * kThreads * kPack;
    if (flat < args.numel) packs[k].load(args, flat, pack_length<A>(args.numel - flat));
  }
  const math::MaskRule rule = rule_of(args.mask);
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    const int64_t flat = start + k * kThreads * kPack;
    if (flat >= args.numel) return;
    const int count = pack_length<A>(args.numel - flat);
    const uint32_t kept = packs[k].kept_at(args, rule, flat, count);
    write<A>(args.out, flat, count, packs[k].evaluate(args, packs[k].bias_at(args, flat, count), kept));
  }
}

struct Tiling {
  int64_t rows, columns, tiles;
  Divisor across, down;
};

/// A thread takes a tile of 8 x 8: it makes the mask a column at a time, and uses it a row at a time.
template <class A, Direction kDirection, Inputs kInputs>
__global__ void __launch_bounds__(kThreads)
    crossed_epilogue_kernel(const __grid_constant__ EpilogueArgs args, const Tiling tiling) {
  int64_t tile = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (tile >= tiling.tiles) return;
  const int64_t left = take_digit(tile, tiling.across) * kPack, top = take_digit(tile, tiling.down) * kPack;
  const int64_t corner = (tile * tiling.rows + top) * tiling.columns + left;
  const int count = pack_length<A>(tiling.columns - left), rows = pack_length<Scattered<float>>(tiling.rows - top);

  const math::MaskRule rule = rule_of(args.mask);
  const int64_t index_stride = args.mask.walk.axes[0].stride;
  uint64_t columns = 0;  // a byte for each
  Place index{0, 0};
#pragma unroll 1
  for (int c = 0; c < count; ++c, --index.run, index.offset += index_stride) {
    if (index.run == 0) index = locate(args.mask.walk, corner + c);
    columns |= uint64_t{run_bits(rule, index.offset)} << 8 * c;
  }

  constexpr int kPacks = 2 * kPacksInFlight<A>;
#pragma unroll 1
  for (int first_row = 0; first_row < rows; first_row += kPacks) {
    EpiloguePack<A, kDirection, kInputs> packs[kPacks];
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (first_row + k < rows) packs[k].load(args, corner + (first_row + k) * tiling.columns, count);
    }
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (first_row + k >= rows) return;
      const int64_t flat = corner + (first_row + k) * tiling.columns;
      const uint32_t kept = (columns >> (first_row + k) & 0x0101010101010101) * 0x0102040810204080 >> 56;
      write<A>(args.out, flat, count, packs[k].evaluate(args, packs[k].bias_at(args, flat, count), kept));
    }
  }
}

template <Direction kDirection, Inputs kInputs>
struct Form {
  static constexpr Direction direction = kDirection;
  static constexpr Inputs inputs = kInputs;
};

/// Calls `body(access, form)` with the types that choose a kernel.
template <class Body>
void with_kernel(Direction direction, const EpilogueArgs& args, Access access, const Body& body) {
  with_access(access, [&](auto a) {
    // Without an activation, backward is dropout of the gradient.
    if (inputs_of(args) == Inputs::kFirst) return body(a, Form<Direction::kForward, Inputs::kFirst>{});
    if (direction == Direction::kForward) return body(a, Form<Direction::kForward, Inputs::kBoth>{});
    body(a, Form<Direction::kBackward, Inputs::kBoth>{});
  });
}

}  // namespace

void launch_epilogue(Direction direction, const EpilogueArgs& args, const Launch& launch) {
  with_kernel(direction, args, launch.access, [&](auto access, auto form) {
    using A = decltype(access);
    using F = decltype(form);
    const int64_t blocks = divide_up(args.numel, kThreads * kPacksInFlight<A> * kPack);
    epilogue_kernel<A, F::direction, F::inputs><<<blocks, kThreads, 0, launch.stream>>>(args);
  });
}

void launch_crossed_epilogue(Direction direction, const EpilogueArgs& args, int64_t rows, int64_t columns,
                             const Launch& launch) {
  const int64_t across = divide_up(columns, kPack), down = divide_up(rows, kPack);
  const Tiling tiling{rows, columns, args.numel / (rows * columns) * down * across, Divisor(across), Divisor(down)};
  with_kernel(direction, args, launch.access, [&](auto access, auto form) {
    using F = decltype(form);
    crossed_epilogue_kernel<decltype(access), F::direction, F::inputs>
        <<<divide_up(tiling.tiles, kThreads), kThreads, 0, launch.stream>>>(args, tiling);
  });
}

}  // namespace leanops::cuda
