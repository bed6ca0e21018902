#pragma once

#include "ops/cpu/sums.h"

namespace leanops::cpu::CPU_CAPABILITY {

/// For a bias whose every element covers long runs of `step` positions, such as a channel of NCHW images.
template <class T>
void sum_runs(const at::Tensor& out, int64_t step, int64_t numel, const Source& grad) {
  using V = Vec<at::opmath_type<T>>;
  const int64_t channels = out.numel(), spans_per_run = divide_up(step, kSpan);
  const Strips strips(numel / (channels * step) * spans_per_run, kSpan);
  const PartialSums partial(strips.count(), channels);
  const int64_t tasks = strips.count() * channels;
  at::parallel_for(0, tasks, divide_up(kGrain, divide_up(numel, tasks)), [&](int64_t begin, int64_t end) {
    Reader<T> reader(grad);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t strip = task / channels, channel = task % channels;
      double sum = 0;
      for (int64_t span = strips.begin(strip); span < strips.end(strip); ++span) {
        const int64_t skipped = span % spans_per_run * kSpan, count = std::min(kSpan, step - skipped);
        const T* values = reader.read((span / spans_per_run * channels + channel) * step + skipped, count);
        V low(0), high(0);
        for (int64_t i = 0; i < count; i += kStep<T>) {
          low = low + load_vector(values + i);
          high = high + load_vector(values + i + V::size());
        }
        sum += sum_of_lanes(low + high);
      }
      partial.row(strip)[channel] = sum;
    }
  });
  partial.finish(out, 1);
}

template <class T>
void run_bias_gradient(const at::Tensor& sums, const at::Tensor& grad, int64_t dim) {
  using Compute = at::opmath_type<T>;
  const MemoryOrder order(grad);
  const Source source(grad, order);
  const int64_t step = order.step_of(dim);
  if (step >= kSpan) return sum_runs<T>(sums, step, grad.numel(), source);
  sum_columns<Compute>(sums, step, grad.numel(), [&] {
    return [reader = Reader<T>(source)](int64_t flat, int64_t count, Compute* column_sums) mutable {
      const T* values = reader.read(flat, count);
      for (int64_t i = 0; i < count; i += Vec<Compute>::size()) accumulate(column_sums + i, load_vector(values + i));
    };
  });
}

}  // namespace leanops::cpu::CPU_CAPABILITY
