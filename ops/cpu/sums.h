#pragma once

// Sums over rows. The rows are cut into strips by their number alone, so the bits don't depend on the thread count.

#include <ATen/Parallel.h>

#include <memory>
#include <numeric>
#include <vector>

#include "ops/cpu/operands.h"

namespace leanops::cpu::CPU_CAPABILITY {

/// Rows are summed in the compute type this many at a time, and those sums in double, so error does not grow with the
/// number of rows.
constexpr int64_t kRowsPerFlush = 16;

class Strips {
 public:
  Strips(int64_t rows, int64_t width)
      : rows_(rows), height_(std::max({divide_up(rows, kMost), divide_up(kGrain, width), kRowsPerFlush})) {}

  int64_t count() const { return divide_up(rows_, height_); }
  int64_t begin(int64_t strip) const { return strip * height_; }
  int64_t end(int64_t strip) const { return std::min(begin(strip + 1), rows_); }

 private:
  static constexpr int64_t kMost = 64;

  int64_t rows_, height_;
};

/// Holds one row of sums for each strip.
class PartialSums {
 public:
  PartialSums(int64_t strips, int64_t width) : strips_(strips), width_(width), sums_(new double[strips * width]) {}

  double* row(int64_t strip) const { return sums_.get() + strip * width_; }

  /// Adds the strips up. Column j belongs to element j / step of `out`, wrapping round.
  void finish(const at::Tensor& out, int64_t step) const {
    at::parallel_for(0, width_, divide_up(kGrain / 4, strips_), [&](int64_t begin, int64_t end) {
      double* __restrict first = row(0);
      for (int64_t strip = 1; strip < strips_; ++strip) {
        const double* __restrict other = row(strip);
        for (int64_t j = begin; j < end; ++j) first[j] += other[j];
      }
    });
    if (width_ == out.numel()) return Target(out).write(0, row(0), width_);
    std::vector<double> totals(out.numel());
    for (const double* next = row(0); next < row(1);) {
      for (double& total : totals) {
        total = std::accumulate(next, next + step, total);
        next += step;
      }
    }
    Target(out).write(0, totals.data(), out.numel());
  }

 private:
  int64_t strips_, width_;
  std::unique_ptr<double[]> sums_;
};

/// Holds one thread's running sums of some columns of a strip.
template <class T>
class ColumnSums {
 public:
  ColumnSums(double* sums, int64_t width) : sums_(sums), width_(width), recent_(divide_up(width, kSpan) * kSpan) {
    std::fill_n(sums, width, 0);
  }

  /// Where to add the current row, with room for whole spans.
  T* data() { return recent_.data(); }

  void end_row(bool is_last) {
    if (++rows_ % kRowsPerFlush != 0 && !is_last) return;
    for (int64_t j = 0; j < width_; ++j) sums_[j] += recent_[j];
    std::fill(recent_.begin(), recent_.end(), 0);
  }

 private:
  double* sums_;
  int64_t width_, rows_ = 0;
  std::vector<T> recent_;
};

template <class T>
LEANOPS_INLINE void accumulate(T* sums, const Vec<T>& values) {
  (Vec<T>::loadu(sums) + values).store(sums);
}

/// Sums flat positions into `out`, which they step through every `step` positions. Each thread gets a body from
/// `make_body()`; `body(flat, count, sums)` adds a span's values to `sums`.
template <class T, class MakeBody>
void sum_columns(const at::Tensor& out, int64_t step, int64_t numel, const MakeBody& make_body) {
  // Narrow rows are laid side by side, and wide ones cut so that their sums stay in the L1 cache.
  constexpr int64_t kCut = 16 * kSpan;
  const int64_t period = out.numel() * step;
  const int64_t width = period >= kSpan ? period : period * std::min(kSpan / std::gcd(period, kSpan), kCut / period);
  const Strips strips(divide_up(numel, width), width);
  const int64_t cuts = divide_up(width, kCut);
  const PartialSums partial(strips.count(), width);
  at::parallel_for(0, strips.count() * cuts, 1, [&](int64_t begin, int64_t end) {
    auto body = make_body();
    for (int64_t task = begin; task < end; ++task) {
      const int64_t strip = task / cuts, left = task % cuts * kCut, columns = std::min(kCut, width - left);
      ColumnSums<T> sums(partial.row(strip) + left, columns);
      for (int64_t row = strips.begin(strip); row < strips.end(strip); ++row) {
        const int64_t start = row * width + left;
        for_each_span(start, std::min(start + columns, numel),
                      [&](int64_t flat, int64_t count) { body(flat, count, sums.data() + (flat - start)); });
        sums.end_row(row + 1 == strips.end(strip));
      }
    }
  });
  partial.finish(out, step);
}

template <class T>
LEANOPS_INLINE double sum_of_lanes(const Vec<T>& values) {
  T lanes[Vec<T>::size()];
  values.store(lanes);
  return std::accumulate(lanes, lanes + Vec<T>::size(), 0.0);
}

}  // namespace leanops::cpu::CPU_CAPABILITY
