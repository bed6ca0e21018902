#include "ops/cuda/overlap.cuh"
#include "ops/cuda/walk.cuh"
#include "ops/packing/cuda/launch.h"

namespace leanops::cuda {
namespace {

constexpr int kThreads = 256, kUnitsPerThread = 4;

/// What one access moves.
template <class Word, int kWords = 1>
struct alignas(sizeof(Word) * kWords) Unit {
  Word words[kWords];
};

LEANOPS_INLINE int64_t unit_number(int k) {
  return (int64_t{blockIdx.x} * kUnitsPerThread + k) * kThreads + threadIdx.x;
}

template <class U>
__global__ void __launch_bounds__(kThreads) take_rows_kernel(TableRows from, Divisor width, int64_t available, U* to) {
  wait_for_earlier_kernels();
  const auto units = static_cast<int64_t>(width.value);
  U values[kUnitsPerThread]{};
#pragma unroll
  for (int k = 0; k < kUnitsPerThread; ++k) {
    int64_t row = unit_number(k);
    const int64_t column = take_digit(row, width), source = row < from.count ? from.table[row] : -1;
    if (source >= 0 && source < available) values[k] = static_cast<const U*>(from.data)[source * units + column];
  }
#pragma unroll
  for (int k = 0; k < kUnitsPerThread; ++k) {
    if (unit_number(k) < from.count * units) to[unit_number(k)] = values[k];
  }
}

struct FloatFormat {
  int bits;
  uint64_t exponent, signs;  // of one number, and of each in 64 bits
};

template <class U>
__global__ void __launch_bounds__(kThreads)
    check_skipped_kernel(TableRows grad, Divisor width, FloatFormat format, uint8_t* overflow, int32_t* is_bad) {
  wait_for_earlier_kernels();
  U values[kUnitsPerThread]{};
#pragma unroll
  for (int k = 0; k < kUnitsPerThread; ++k) {
    int64_t row = unit_number(k);
    take_digit(row, width);
    if (row < grad.count && grad.table[row] < 0) values[k] = static_cast<const U*>(grad.data)[unit_number(k)];
  }
  const uint64_t one_number = ~uint64_t{0} >> (64 - format.bits);
#pragma unroll
  for (const U& unit : values) {
#pragma unroll
    for (const uint64_t word : unit.words) {
      // Two shifts, since one of 64 bits is undefined.
      for (uint64_t rest = word & ~format.signs; rest != 0; rest = rest >> 1 >> (format.bits - 1)) {
        if ((rest & format.exponent) == format.exponent) {
          for (int byte = 0; byte < format.bits / 8; ++byte) overflow[byte] = 0xFF;
        } else if ((rest & one_number) != 0) {
          *is_bad = 1;
        }
      }
    }
  }
}

/// Calls `body(unit, grid, width)` with the widest unit that suits the rows.
template <class Body>
void with_unit(const TableRows& rows, const void* other, const Body& body) {
  const uintptr_t all = reinterpret_cast<uintptr_t>(rows.data) | reinterpret_cast<uintptr_t>(other) | rows.row_bytes;
  const auto suits = [&](auto unit) {
    if (all % sizeof(unit) != 0) return false;
    const int64_t width = rows.row_bytes / sizeof(unit);
    body(unit, dim3(divide_up(rows.count * width, kThreads * kUnitsPerThread)), Divisor(width));
    return true;
  };
  static_cast<void>(suits(Unit<uint64_t, 2>{}) || suits(Unit<uint64_t>{}) || suits(Unit<uint32_t>{}) ||
                    suits(Unit<uint16_t>{}) || suits(Unit<uint8_t>{}));
}

}  // namespace

void launch_take_rows(const TakeRowsArgs& args, const Launch& launch) {
  with_unit(args.from, args.to, [&](auto unit, dim3 grid, const Divisor& width) {
    using U = decltype(unit);
    launch_overlapped(take_rows_kernel<U>, grid, kThreads, 0, launch, args.from, width, args.available,
                      static_cast<U*>(args.to));
  });
}

void launch_check_skipped(const SkippedGradientArgs& args, int32_t* is_bad, const Launch& launch) {
  constexpr FloatFormat kFormats[] = {{16, 0x7C00, 0x8000800080008000},
                                      {16, 0x7F80, 0x8000800080008000},
                                      {32, 0x7F800000, 0x8000000080000000},
                                      {64, 0x7FF0000000000000, 0x8000000000000000}};
  const FloatFormat format = kFormats[static_cast<int>(args.dtype)];
  with_unit(args.grad, nullptr, [&](auto unit, dim3 grid, const Divisor& width) {
    launch_overlapped(check_skipped_kernel<decltype(unit)>, grid, kThreads, 0, launch, args.grad, width, format,
                      static_cast<uint8_t*>(args.overflow), is_bad);
  });
}

}  // namespace leanops::cuda
