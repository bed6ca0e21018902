#include "ops/common/rows.h"
#include "ops/cpu/levels.h"
#include "ops/cpu/runs.h"
#include "ops/cpu/sums.h"
#include "ops/cross_entropy/args.h"
#include "ops/math/cross_entropy.h"

namespace leanops::cpu::CPU_CAPABILITY {
namespace {

namespace loss = ops::cross_entropy;

/// A row is read from memory once, in pieces that stay in the L1 cache for a second look.
constexpr int64_t kPiece = 4 * kSpan;

struct LossMath : VecMath {
  template <class V>
  static LEANOPS_INLINE V tanh(const V& a) {
    return a.tanh();
  }
};

template <class T>
math::LogitTransform<T> transform_of(const loss::Options& options) {
  return math::LogitTransform<T>::of(options.scale, options.softcap);
}

/// Turns stored values into logits, in place.
template <class T>
void transform(const loss::Options& options, T* values, int64_t length) {
  if (!options.transforms()) return;
  const auto to_logits = [logits = transform_of<T>(options)](const Vec<T>& x) {
    return logits.template at<LossMath>(x).value;
  };
  at::vec::map(to_logits, values, values, length);
}

/// Where each row's entry lies, in a tensor whose rows run along `inner_dim` and the dimension before it.
class RowOffsets {
 public:
  RowOffsets(const at::Tensor& tensor, int64_t inner_dim)
      : length_(size_at(tensor, inner_dim)),
        outer_(stride_at(tensor, inner_dim - 1)),
        inner_(stride_at(tensor, inner_dim)) {}

  int64_t operator[](int64_t row) const { return row / length_ * outer_ + row % length_ * inner_; }

 private:
  int64_t length_, outer_, inner_;
};

class LogitRows {
 public:
  explicit LogitRows(const loss::Args& args)
      : count(args.target.numel()),
        classes(args.logits.size(-1)),
        logits_(args.logits),
        targets_(args.target.const_data_ptr<int64_t>()),
        logits_at_(args.logits, -2),
        targets_at_(args.target, -1) {}

  int64_t target(int64_t row) const { return targets_[targets_at_[row]]; }

  template <class T>
  void read(int64_t row, int64_t column, T* values, int64_t length) const {
    logits_.read(logits_at_[row] + column, values, length);
  }

  int64_t count, classes;

 private:
  Runs logits_;
  const int64_t* targets_;
  RowOffsets logits_at_, targets_at_;
};

/// The pieces are joined in double, so that the error does not grow with the number of classes. Each goes to
/// `keep(column, piece, length)` too.
template <class T, class Keep>
math::RowSummary<double> summarise(const LogitRows& rows, int64_t row, const loss::Options& options, const Keep& keep) {
  using V = Vec<T>;
  math::RowSummary<double> summary{std::numeric_limits<T>::lowest()};
  alignas(64) T piece[kPiece];
  for (int64_t column = 0; column < rows.classes; column += kPiece) {
    const int64_t length = std::min(kPiece, rows.classes - column), padded = divide_up(length, V::size()) * V::size();
    rows.read(row, column, piece, length);
    keep(column, piece, length);
    transform(options, piece, length);
    if (options.label_smoothing != 0) {
      std::fill(piece + length, piece + padded, 0);
      V total(0);
      for (int64_t i = 0; i < padded; i += V::size()) total = total + V::loadu(piece + i);
      summary.total += sum_of_lanes(total);
    }
    std::fill(piece + length, piece + padded, -std::numeric_limits<T>::infinity());
    // This maximum may lose a NaN, which the exponentials keep.
    const auto larger = [](const V& a, const V& b) { return at::vec::clamp_min(a, b); };
    V tops(static_cast<T>(summary.largest)), exponentials(0);
    for (int64_t i = 0; i < padded; i += V::size()) tops = larger(tops, V::loadu(piece + i));
    const T top = at::vec::vec_reduce_all<T>(larger, tops);
    if (top > summary.largest) summary.raise_to(top);
    const V shift(static_cast<T>(summary.largest));
    for (int64_t i = 0; i < padded; i += V::size()) {
      exponentials = exponentials + math::exp_below<VecMath>(V::loadu(piece + i), shift);
    }
    summary.exponentials += sum_of_lanes(exponentials);
  }
  return summary;
}

template <class T>
void run_loss(const loss::Args& args, const loss::Outputs& out) {
  const LogitRows rows(args);
  const loss::Options& options = args.options;
  const math::SoftmaxStats<T> softmax_stats{out.softmax_stats.mutable_data_ptr<T>(), rows.count};
  std::vector<double> losses(rows.count);
  const std::optional<Target> copy = out.copy.defined() ? std::optional(Target(out.copy)) : std::nullopt;
  at::parallel_for(0, rows.count, divide_up(kGrain, rows.classes), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      softmax_stats.largest(row) = softmax_stats.reciprocal(row) = 0;
      const auto keep = [&](int64_t column, const T* piece, int64_t length) {
        if (copy) copy->write(row * rows.classes + column, piece, length);
      };
      if (rows.target(row) == options.ignore_index) {
        alignas(64) static constexpr T kZeros[kPiece]{};
        for (int64_t column = 0; column < rows.classes; column += kPiece) {
          keep(column, kZeros, std::min(kPiece, rows.classes - column));
        }
        continue;
      }
      const math::RowSummary<double> summary = summarise<T>(rows, row, options, keep);
      T picked = 0;
      rows.read(row, rows.target(row), &picked, 1);
      transform(options, &picked, 1);
      summary.save(softmax_stats, row);
      losses[row] = summary.loss(picked, rows.classes, options.label_smoothing);
    }
  });

  int64_t divisor = 1;
  if (options.reduction == loss::kMean) {
    divisor = 0;
    for (int64_t row = 0; row < rows.count; ++row) divisor += rows.target(row) != options.ignore_index;
  }
  softmax_stats.divisor() = static_cast<T>(divisor);
  if (options.reduction != loss::kNone) {
    losses = {std::accumulate(losses.begin(), losses.end(), 0.0) / static_cast<double>(divisor)};
  }
  std::copy(losses.begin(), losses.end(), out.loss.mutable_data_ptr<T>());
}

template <class T>
void run_loss_gradient(const loss::BackwardArgs& args, const at::Tensor& grad_logits) {
  using V = Vec<T>;
  const LogitRows rows(args.forward);
  const loss::Options& options = args.forward.options;
  const math::SoftmaxStats<const T> softmax_stats{args.softmax_stats.const_data_ptr<T>(), rows.count};
  const T* grad = args.grad.const_data_ptr<T>();
  const RowOffsets grad_at(args.grad, -1);
  const Target out(grad_logits);
  const int64_t out_stride = loss::row_stride_of(grad_logits);
  const math::LogitTransform<T> logits = transform_of<T>(options);
  const bool transforms = options.transforms();
  at::parallel_for(0, rows.count, divide_up(kGrain, rows.classes), [&](int64_t begin, int64_t end) {
    alignas(64) T piece[kPiece]{};
    for (int64_t row = begin; row < end; ++row) {
      const int64_t target = rows.target(row);
      const math::RowGradient<T> gradient(softmax_stats, row, grad[grad_at[row]], rows.classes,
                                          static_cast<T>(options.label_smoothing));
      const auto gradient_of = [&](const V& x, const V& labels) LEANOPS_INLINE_LAMBDA {
        if (!transforms) return gradient.template of<VecMath>(x, labels);
        const auto [value, slope] = logits.template at<LossMath>(x);
        return gradient.template of<VecMath>(value, labels) * slope;
      };
      for (int64_t column = 0; column < rows.classes; column += kPiece) {
        const int64_t length = std::min(kPiece, rows.classes - column);
        if (target == options.ignore_index) {
          std::fill_n(piece, length, 0);
        } else {
          rows.read(row, column, piece, length);
          const bool has_target = target >= column && target < column + length;
          const V picked(has_target ? piece[target - column] : 0), labels(gradient.other_label);
          for (int64_t i = 0; i < length; i += V::size()) {
            gradient_of(V::loadu(piece + i), labels).store(piece + i);
          }
          if (has_target) gradient_of(picked, V(gradient.target_label)).store(piece + target - column, 1);
        }
        out.write(row * out_stride + column, piece, length);
      }
    }
  });
}

}  // namespace
}  // namespace leanops::cpu::CPU_CAPABILITY

namespace leanops::cpu {

template <>
void run_at<kLevel>(const ops::cross_entropy::Args& args, const ops::cross_entropy::Outputs& out) {
  (is_double(args.logits) ? CPU_CAPABILITY::run_loss<double> : CPU_CAPABILITY::run_loss<float>)(args, out);
}

template <>
void run_at<kLevel>(const ops::cross_entropy::BackwardArgs& args, const at::Tensor& grad_logits) {
  using CPU_CAPABILITY::run_loss_gradient;
  (is_double(grad_logits) ? run_loss_gradient<double> : run_loss_gradient<float>)(args, grad_logits);
}

}  // namespace leanops::cpu
