#pragma once

// The one kernel behind dropout, bias_add and bias_dropout_add, in both directions.

#include "ops/common/epilogue.h"
#include "ops/cpu/masked_spans.h"
#include "ops/cpu/sums.h"

namespace leanops::cpu::CPU_CAPABILITY {

using math::Direction;

/// (first, second) is (x, residual) forward and (grad, x) backward.
struct EpilogueInputs {
  EpilogueInputs(const at::Tensor& first, const at::Tensor& second, const Epilogue& epilogue, const MemoryOrder& order,
                 at::ScalarType compute)
      : stages(epilogue.stages()),
        converted_bias(stages.bias ? epilogue.bias.to(compute) : at::Tensor()),
        first(first, order),
        second(second, order),
        bias(stages.bias ? Source(converted_bias, order.walk_along(converted_bias, epilogue.dim)) : Source()),
        mask(epilogue.mask, order) {}

  math::Stages stages;
  at::Tensor converted_bias;  // once, rather than for each row
  Source first, second, bias;
  MaskSource mask;
};

/// Runs one thread's share of an epilogue. T is the dtype that the operands share, or the compute type if they share
/// none.
template <class T, Direction kDirection>
class EpilogueKernel {
 public:
  using Compute = at::opmath_type<T>;

  EpilogueKernel(const EpilogueInputs& inputs, const Target& out)
      : inputs_(inputs), out_(out), first_(inputs.first), second_(inputs.second), bias_(inputs.bias) {}

  /// Writes a span and, given `sums`, adds its values to them before they are rounded.
  void operator()(int64_t flat, int64_t count, const uint8_t* kept, Compute* sums = nullptr) {
    const Span span{first_.read(flat, count), second_.read(flat, count), bias_.read(flat, count), kept, sums, count};
    write_span<T>(out_, flat, count, [&](T* out) {
      if (inputs_.stages.activation != Activation::kNone) return compute<Work::kAny>(out, span);
      if (inputs_.stages.dropout) return compute<Work::kDropping>(out, span);
      compute<Work::kAdding>(out, span);
    });
  }

 private:
  struct Span {
    const T *first, *second;
    const Compute* bias;
    const uint8_t* kept;
    Compute* sums;
    int64_t count;
  };

  enum class Work : uint8_t { kAdding, kDropping, kAny };

  template <Work kWork>
  void compute(T* out, const Span span) const {
    using V = Vec<Compute>;
    math::Stages stages = inputs_.stages;
    if (kWork != Work::kAny) stages = {stages.bias, Activation::kNone, kWork == Work::kDropping, stages.residual};
    const V scale(static_cast<Compute>(inputs_.mask.scale));
    const auto value_at = [&](int64_t i) __attribute__((always_inline)) {
      const V value =
          math::epilogue_toward<kDirection, VecMath>(stages, load_vector(span.first + i), load_vector(span.bias + i),
                                                     factor_at(span.kept + i, scale), load_vector(span.second + i));
      if (kDirection == Direction::kBackward && span.sums) accumulate(span.sums + i, value);
      return value;
    };
    for (int64_t i = 0; i < span.count; i += kStep<T>) {
      const V low = value_at(i), high = value_at(i + V::size());
      store_vectors(out + i, low, high);
      if (kWork == Work::kAdding) {
        // With no pause between spans, a burst of prefetches would only wait for itself.
        __builtin_prefetch(span.first + i + 2 * kSpan);
        __builtin_prefetch(out + i + 2 * kSpan, /*rw=*/1);
      }
    }
    if (kWork == Work::kAdding) return;
    prefetch_after<false>(span.first);
    if (inputs_.second.data) prefetch_after<false>(span.second);
    prefetch_after<true>(out);
  }

  const EpilogueInputs& inputs_;
  const Target& out_;
  Reader<T> first_, second_;
  Reader<Compute> bias_;
};

/// `grad_bias` is undefined going forward.
template <Direction kDirection>
void run_epilogue(const at::Tensor& out, const at::Tensor& grad_bias, const at::Tensor& first, const at::Tensor& second,
                  const Epilogue& epilogue) {
  const at::ScalarType compute = compute_dtype(out, grad_bias, first, second, epilogue.bias);
  const auto shares_dtype = [&](const at::Tensor& other) { return !other.defined() || other.dtype() == first.dtype(); };
  const bool uniform = shares_dtype(out) && shares_dtype(second) && compute == compute_dtype(first);
  const EpilogueInputs inputs(first, second, epilogue, order_for(out, first), compute);
  const Target target(out);
  with_dtype(uniform ? first.scalar_type() : compute, [&](auto type) {
    using Kernel = EpilogueKernel<decltype(type), kDirection>;
    if constexpr (kDirection == Direction::kBackward) {
      if (grad_bias.defined()) {
        return sum_columns<typename Kernel::Compute>(grad_bias, 1, first.numel(), [&] {
          return [kernel = Kernel(inputs, target), mask = MaskReader(inputs.mask)](int64_t flat, int64_t count,
                                                                                   auto* sums) mutable {
            kernel(flat, count, mask.read(flat, count), sums);
          };
        });
      }
    }
    for_each_masked_span(first.numel(), inputs.mask, [&] { return Kernel(inputs, target); });
  });
}

}  // namespace leanops::cpu::CPU_CAPABILITY
