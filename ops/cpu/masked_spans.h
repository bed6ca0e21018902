#pragma once

// The order in which to visit spans so that their mask comes cheaply.

#include <ATen/Parallel.h>

#include <array>

#include "ops/cpu/mask.h"

namespace leanops::cpu::CPU_CAPABILITY {

/// Starts fetching the memory that follows a span, which would otherwise sit idle while the next mask is made.
template <bool kForWriting, class T>
LEANOPS_INLINE void prefetch_after(const T* span) {
  constexpr int64_t kLine = 64 / sizeof(T);
  for (int64_t i = 0; i < kSpan; i += kLine) __builtin_prefetch(span + kSpan + i, kForWriting);
}

/// The mask of a tile of a Crossing. It is made a column at a time, and kept as one byte for eight columns of a row.
class MaskTile {
 public:
  static constexpr int64_t kRows = 128, kColumns = 1024;

  void fill(MaskReader& reader, int64_t corner, int64_t rows, int64_t columns) {
    for (int64_t column = 0; column < columns; ++column) {
      const uint8_t* __restrict kept = reader.read_indices(reader.index_at(corner + column), rows);
      uint8_t* __restrict bits = bits_[column / 8];
      const uint8_t bit = 1 << column % 8, earlier = bit - 1;
      for (int64_t row = 0; row < kRows; ++row) bits[row] = (bits[row] & earlier) | (kept[row] & bit);
    }
  }

  /// Writes a byte for each column, and up to seven more.
  void expand_row(uint8_t* kept, int64_t row, int64_t columns) const {
    for (int64_t group = 0; group * 8 < columns; ++group) std::memcpy(kept + group * 8, &kBytes[bits_[group][row]], 8);
  }

 private:
  static constexpr std::array<uint64_t, 256> kBytes = [] {
    std::array<uint64_t, 256> bytes{};
    for (int bits = 1; bits < 256; ++bits) bytes[bits] = bytes[bits / 2] << 8 | (bits % 2 ? 0xFF : 0);
    return bytes;
  }();

  alignas(64) uint8_t bits_[kColumns / 8][kRows]{};
};

template <class MakeBody>
void for_each_crossed_span(int64_t numel, const MaskSource& mask, Crossing crossing, const MakeBody& make_body) {
  const int64_t width = crossing.columns, height = crossing.rows;
  const int64_t across = divide_up(width, MaskTile::kColumns), down = divide_up(height, MaskTile::kRows);
  const int64_t tiles = numel / (width * height) * down * across;
  at::parallel_for(0, tiles, divide_up(kGrain, divide_up(numel, tiles)), [&](int64_t begin, int64_t end) {
    auto body = make_body();
    MaskReader reader(mask);
    MaskTile tile;
    alignas(64) uint8_t kept[MaskTile::kColumns + kSpan]{};
    for (int64_t t = begin; t < end; ++t) {
      const int64_t left = t % across * MaskTile::kColumns, top = t / across % down * MaskTile::kRows;
      const int64_t columns = std::min(MaskTile::kColumns, width - left),
                    rows = std::min(MaskTile::kRows, height - top);
      const int64_t corner = (t / across / down * height + top) * width + left;
      tile.fill(reader, corner, rows, columns);
      // Whole rows follow each other in memory, so narrow ones go several to a span.
      const int64_t together = across == 1 ? MaskTile::kColumns / columns : 1;
      for (int64_t row = 0; row < rows; row += together) {
        const int64_t taken = std::min(together, rows - row), start = corner + row * width;
        for (int64_t r = 0; r < taken; ++r) tile.expand_row(kept + r * columns, row + r, columns);
        for_each_span(0, taken * columns, [&](int64_t at, int64_t count) { body(start + at, count, kept + at); });
      }
    }
  });
}

/// Each thread gets a body from `make_body()`, and calls `body(flat, count, kept)` on its share of the spans.
template <class MakeBody>
void for_each_masked_span(int64_t numel, const MaskSource& mask, const MakeBody& make_body) {
  if (const auto crossing = crossing_of(mask.walk)) return for_each_crossed_span(numel, mask, *crossing, make_body);
  at::parallel_for(0, divide_up(numel, kSpan), kGrain / kSpan, [&](int64_t begin, int64_t end) {
    auto body = make_body();
    MaskReader reader(mask);
    for_each_span(begin * kSpan, std::min(end * kSpan, numel),
                  [&](int64_t flat, int64_t count) { body(flat, count, reader.read(flat, count)); });
  });
}

}  // namespace leanops::cpu::CPU_CAPABILITY
