#pragma once

// Kernels work on spans: short runs of flat positions.

#include <algorithm>

#include "ops/common/layout.h"
#include "ops/math/inline.h"

namespace leanops::cpu::CPU_CAPABILITY {

constexpr int64_t kSpan = 256;

/// The fewest elements worth a thread, as in ATen.
constexpr int64_t kGrain = 32768;

constexpr int64_t divide_up(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

template <class Body>
LEANOPS_INLINE void for_each_span(int64_t begin, int64_t end, const Body& body) {
  for (int64_t flat = begin; flat < end; flat += kSpan) body(flat, std::min(kSpan, end - flat));
}

/// A position along a Walk. Moving on to the next span, or the next row, needs no division.
class Cursor {
 public:
  explicit Cursor(const Walk& walk) : walk_(walk), inner_(walk.axes[0]) { locate(0); }

  int64_t stride() const { return inner_.stride; }

  LEANOPS_INLINE int64_t seek(int64_t flat) {
    if (flat != flat_) locate(flat);
    return row_offset_ + column_ * inner_.stride;
  }

  /// How many positions, from the one sought, lie `stride()` apart.
  int64_t run() const { return inner_.size - column_; }

  /// Calls `body(done, offset, length)` for each such run of the `count` positions from `flat`.
  template <class Body>
  LEANOPS_INLINE void for_each_run(int64_t flat, int64_t count, const Body& body) {
    for (int64_t done = 0; done < count;) {
      const int64_t offset = seek(flat + done), length = std::min(run(), count - done);
      body(done, offset, length);
      advance(length);
      done += length;
    }
  }

  /// Moves at most `run()` positions.
  LEANOPS_INLINE void advance(int64_t count) {
    flat_ += count;
    column_ += count;
    if (column_ < inner_.size) return;
    if (--rows_left_ <= 0) return locate(flat_);
    column_ = 0;
    row_offset_ += walk_.axes[1].stride;
  }

 private:
  void locate(int64_t flat) {
    flat_ = flat;
    column_ = flat % inner_.size;
    row_offset_ = walk_.start;
    rows_left_ = 0;
    int64_t rest = flat / inner_.size;
    for (size_t a = 1; a < walk_.axes.size(); ++a) {
      const auto [size, stride] = walk_.axes[a];
      if (a == 1 && !walk_.rows) rows_left_ = size - rest % size;
      row_offset_ += (walk_.rows ? walk_.rows[rest % size] : rest % size) * stride;
      rest /= size;
    }
  }

  const Walk& walk_;
  Axis inner_;
  int64_t flat_ = 0, column_ = 0, row_offset_ = 0, rows_left_ = 0;
};

}  // namespace leanops::cpu::CPU_CAPABILITY
