// The norm kernels. Each row goes to and from memory once, and stays in the cache for the passes between.

#include "ops/cpu/epilogue.h"
#include "ops/cpu/levels.h"
#include "ops/math/norm.h"
#include "ops/norm/job.h"

namespace leanops::cpu {
namespace CPU_CAPABILITY {
namespace {

/// A row in the compute type, padded with zeros to whole spans.
template <class T>
class Row {
 public:
  explicit Row(int64_t width) : width_(width), values_(divide_up(width, kSpan) * kSpan) {}

  Row(int64_t width, const at::Tensor& vector) : Row(width) { read(vector, 0); }

  Row(int64_t width, const NormScale& scale) : Row(width, scale.weight) {
    const auto addend = static_cast<T>(scale.addend());
    for (int64_t i = 0; i < width; ++i) values_[i] += addend;
  }

  /// Reads a row of a contiguous tensor. An undefined one leaves zeros.
  void read(const at::Tensor& tensor, int64_t row) {
    if (!tensor.defined()) return;
    with_dtype(tensor.scalar_type(), [&](auto type) {
      convert(values_.data(), static_cast<const decltype(type)*>(tensor.const_data_ptr()) + row * width_, 1, width_);
    });
  }

  void add(const Row& other) {
    for (int64_t i = 0; i < width_; ++i) values_[i] += other.values_[i];
  }

  LEANOPS_INLINE Vec<T> operator[](int64_t i) const { return Vec<T>::loadu(values_.data() + i); }

 private:
  int64_t width_;
  std::vector<T> values_;
};

template <class T>
using Terms = std::array<Vec<T>, 2>;

/// Two sums over a row, of the vectors that `terms_at(i)` gives. Each span is summed apart, which bounds the error.
template <class T, class TermsAt>
LEANOPS_INLINE std::array<T, 2> sum_row(int64_t width, const TermsAt& terms_at) {
  using V = Vec<T>;
  const V zero(0);
  Terms<T> sums{zero, zero};
  const auto add = [](Terms<T>& to, const Terms<T>& terms) { to = {to[0] + terms[0], to[1] + terms[1]}; };
  for (int64_t i = 0; i < width;) {
    Terms<T> even{zero, zero}, odd{zero, zero};
    const int64_t end = std::min(i + kSpan, width);
    for (; i + kStep<T> <= end; i += kStep<T>) {
      add(even, terms_at(i));
      add(odd, terms_at(i + V::size()));
    }
    for (; i < end; i += V::size()) {
      const Terms<T> terms = terms_at(i);
      const int64_t count = std::min<int64_t>(V::size(), end - i);
      add(even, {V::set(zero, terms[0], count), V::set(zero, terms[1], count)});
    }
    add(even, odd);
    add(sums, even);
  }
  return {static_cast<T>(sum_of_lanes(sums[0])), static_cast<T>(sum_of_lanes(sums[1]))};
}

template <class T>
void run_norm(const Norm& job, const NormRows& out) {
  using V = Vec<T>;
  const Epilogue& epilogue = job.sum;
  const bool is_lone = !out.total.defined();
  const at::Tensor &normed = out.normed, &stored_total = is_lone ? epilogue.x : out.total;
  const int64_t width = normed.size(-1), rows = normed.numel() / width;
  const T inverse_width = T(1) / static_cast<T>(width);
  const EpilogueInputs inputs(epilogue.x, epilogue.residual, epilogue, MemoryOrder(normed),
                              c10::CppTypeToScalarType<T>::value);
  const Target total_out(out.total), normed_out(normed), copy_out(out.copy);
  const Row<T> weight(width, job.scale), bias(width, job.bias);
  T* rstd_mean = out.rstd_mean.mutable_data_ptr<T>();
  const bool centred = job.centred;
  at::parallel_for(0, rows, divide_up(kGrain, width), [&](int64_t begin, int64_t end) {
    EpilogueKernel<T, Direction::kForward> add(inputs, total_out);
    MaskReader mask(inputs.mask);
    Row<T> total(width);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t start = row * width;
      if (!is_lone) {
        for_each_span(start, start + width,
                      [&](int64_t flat, int64_t count) { add(flat, count, mask.read(flat, count)); });
      }
      total.read(stored_total, row);

      const T estimate =
          centred ? sum_row<T>(width, [&](int64_t i) { return Terms<T>{total[i], V(0)}; })[0] * inverse_width : 0;
      const auto [sum, sum_of_squares] = sum_row<T>(width, [&](int64_t i) {
        const V deviation = total[i] - V(estimate);
        return Terms<T>{deviation, deviation * deviation};
      });
      const math::Spread<T> spread =
          math::spread_of<T>(centred ? sum : 0, sum_of_squares, width, inverse_width, job.eps);
      rstd_mean[row] = spread.rstd;
      if (centred) rstd_mean[rows + row] = estimate + spread.shift;

      const V centre(estimate), shift(spread.shift), rstd(spread.rstd);
      for_each_span(0, width, [&](int64_t left, int64_t count) {
        write_span<T>(normed_out, start + left, count, [&](T* values) {
          for (int64_t i = 0; i < count; i += V::size()) {
            const V unit = (total[left + i] - centre - shift) * rstd;
            at::vec::fmadd(unit, weight[left + i], bias[left + i]).store(values + i);
          }
          copy_out.write(start + left, values, count);
        });
      });
    }
  });
}

template <class T>
void run_norm_backward(const NormBackward& job, const NormGradients& grads) {
  using V = Vec<T>;
  const at::Tensor& grad_normed = job.grad_normed;
  const int64_t width = grad_normed.size(-1), rows = grad_normed.numel() / width;
  const T inverse_width = T(1) / static_cast<T>(width);
  const MemoryOrder order(grad_normed);
  const MaskSource mask_source(job.mask, order);
  const Source grad_total_source(job.grad_total, order);
  const Target x_out(grads.x), residual_out(grads.residual);
  const Row<T> weight(width, job.scale);
  const T* rstd_mean = job.rstd_mean.const_data_ptr<T>();
  const bool centred = job.centred(), drops = job.mask.drops();
  const bool sums_bias = grads.bias.defined(), sums_norm = grads.norm_weight.defined() || grads.norm_bias.defined();
  const V scale(static_cast<T>(mask_source.scale));

  const Strips strips(rows, width);
  const PartialSums bias(strips.count(), width), norm_weight(strips.count(), width), norm_bias(strips.count(), width);
  at::parallel_for(0, strips.count(), 1, [&](int64_t begin, int64_t end) {
    MaskReader mask_reader(mask_source);
    Reader<T> grad_total_reader(grad_total_source);
    Row<T> total(width), grad(width), grad_copy(job.grad_copy.defined() ? width : 0);
    for (int64_t strip = begin; strip < end; ++strip) {
      ColumnSums<T> bias_sums(bias.row(strip), width), weight_sums(norm_weight.row(strip), width),
          norm_bias_sums(norm_bias.row(strip), width);
      for (int64_t row = strips.begin(strip); row < strips.end(strip); ++row) {
        total.read(job.total, row);
        grad.read(grad_normed, row);
        if (job.grad_copy.defined()) {
          grad_copy.read(job.grad_copy, row);
          grad.add(grad_copy);
        }
        const V rstd(rstd_mean[row]), mean(centred ? rstd_mean[rows + row] : 0);
        const auto [sum_scaled, sum_scaled_unit] = sum_row<T>(width, [&](int64_t i) {
          const V unit = (total[i] - mean) * rstd, scaled = grad[i] * weight[i];
          if (sums_norm) {
            accumulate(weight_sums.data() + i, grad[i] * unit);
            accumulate(norm_bias_sums.data() + i, grad[i]);
          }
          return Terms<T>{scaled, scaled * unit};
        });

        const V mean_scaled(centred ? sum_scaled * inverse_width : 0),
            mean_scaled_unit(sum_scaled_unit * inverse_width);
        for_each_span(0, width, [&](int64_t left, int64_t count) {
          const int64_t flat = row * width + left;
          const uint8_t* kept = mask_reader.read(flat, count);
          const T* direct = grad_total_reader.read(flat, count);
          write_span<T>(x_out, flat, count, [&](T* grad_x) {
            write_span<T>(residual_out, flat, count, [&](T* grad_residual) {
              for (int64_t i = 0, j = left; i < count; i += V::size(), j += V::size()) {
                V value = load_vector(direct + i) + math::norm_gradient(grad[j] * weight[j], (total[j] - mean) * rstd,
                                                                        mean_scaled, mean_scaled_unit, rstd);
                value.store(grad_residual + i);
                if (drops) value = value * factor_at(kept + i, scale);
                value.store(grad_x + i);
                if (sums_bias) accumulate(bias_sums.data() + j, value);
              }
              prefetch_after<true>(grad_x);
              prefetch_after<true>(grad_residual);
              prefetch_after<false>(direct);
            });
          });
        });
        for (ColumnSums<T>* sums : {&bias_sums, &weight_sums, &norm_bias_sums})
          sums->end_row(row + 1 == strips.end(strip));
      }
    }
  });
  if (sums_bias) bias.finish(grads.bias, 1);
  if (grads.norm_weight.defined()) norm_weight.finish(grads.norm_weight, 1);
  if (grads.norm_bias.defined()) norm_bias.finish(grads.norm_bias, 1);
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_at<kLevel>(const Norm& job, const NormRows& out) {
  const auto kernel = is_double(out.rstd_mean) ? CPU_CAPABILITY::run_norm<double> : CPU_CAPABILITY::run_norm<float>;
  kernel(job, out);
}

template <>
void run_at<kLevel>(const NormBackward& job, const NormGradients& out) {
  const auto kernel =
      is_double(job.rstd_mean) ? CPU_CAPABILITY::run_norm_backward<double> : CPU_CAPABILITY::run_norm_backward<float>;
  kernel(job, out);
}

}  // namespace leanops::cpu
