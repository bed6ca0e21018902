// The op on any device: for each slice of rows a GEMM, the loss kernels, which turn its logits into their gradient in
// place, and the GEMMs of that gradient.

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/zeros.h>

#include "ops/common/private_op.h"
#include "ops/gemm/gemm.h"
#include "ops/gemm/matrix.h"
#include "ops/linear_cross_entropy/args.h"

namespace leanops::ops::linear_cross_entropy {
namespace {

using gemm::Matrix;

/// cuBLAS is slow at an odd extent, and searches for a kernel at each new one.
int64_t padded_rows(int64_t rows, at::Device device) {
  const int64_t step = device.is_cpu() ? 1 : 128;
  return (rows + step - 1) / step * step;
}

Matrix padded(const Matrix& matrix, at::ScalarType dtype, int64_t rows, int64_t columns) {
  gemm::Copier copier;
  Matrix result = copier.joined(matrix, dtype, rows, columns);
  copier.run();
  return result;
}

at::Tensor padded(const at::Tensor& vector, int64_t length, const at::Scalar& fill = 0) {
  return vector.size(0) == length ? vector : at::constant_pad_nd(vector, {0, length - vector.size(0)}, fill);
}

/// Some of the rows that are multiplied.
struct Slice {
  const OptionalTensor& counted_rows;
  int64_t first, count;

  at::Tensor take(const at::Tensor& all) const {
    return counted_rows ? all.index_select(0, counted_rows->narrow(0, first, count)) : all.narrow(0, first, count);
  }

  /// `values` may have more rows, which are padding.
  void put(const at::Tensor& all, const at::Tensor& values) const {
    const at::Tensor own = values.narrow(0, 0, count);
    counted_rows ? all.index_copy_(0, counted_rows->narrow(0, first, count), own)
                 : all.narrow(0, first, count).copy_(own);
  }
};

class SlicedLoss {
 public:
  /// `grad` is undefined if no gradient is needed.
  SlicedLoss(const Args& args, const at::Tensor& grad, Needed needed)
      : args_(args.x.is_cpu() ? args.with_counted_rows() : args),
        needed_(needed),
        dtype_(args.x.scalar_type()),
        rows_(args.target.numel()),
        multiplied_(args_.counted_rows ? args_.counted_rows->size(0) : rows_),
        classes_(args.weight.size(0)),
        width_(args.x.size(-1)),
        x_(args.x.reshape({rows_, width_})),
        target_(args.target.reshape({rows_})),
        losses_(at::zeros({rows_}, args.wide())) {
    const auto padded_width = [&](int64_t width) {
      return gemm::padded_width(width, multiplied_, dtype_, x_.device());
    };
    weight_ = padded(Matrix::of(args.weight), dtype_, padded_width(classes_), padded_width(width_));
    if (args.bias) bias_ = padded(*args.bias, weight_.rows);
    if (grad.defined()) grad_ = args.options.grad_of_rows(grad, target_).expand_as(args.target).reshape({rows_});
    if (needed.x) of_x_ = at::empty({rows_, width_}, x_.options());
    if (needed.x && args_.counted_rows) of_x_.zero_();
    if (needed.bias) of_bias_ = at::zeros({classes_}, args.wide());
  }

  Outputs run() {
    for (int64_t first = 0, step = rows_in_a_slice(x_.device()); first < multiplied_; first += step) {
      add({args_.counted_rows, first, std::min(step, multiplied_ - first)});
    }
    Outputs out{args_.options.reduced(losses_.view(args_.target.sizes()), target_), {}, {}, {}};
    if (needed_.x) out.x = of_x_.view(args_.x.sizes());
    if (needed_.weight) out.weight = weight_gradient();
    if (needed_.bias) out.bias = of_bias_.to(dtype_);
    return out;
  }

 private:
  void add(const Slice& slice) {
    const int64_t rows = padded_rows(slice.count, x_.device()), ignore_index = args_.options.ignore_index;
    const at::Tensor target = slice.take(target_);
    at::Tensor taken = slice.take(x_);
    if (!args_.counted_rows) taken = taken.masked_fill(target.eq(ignore_index).unsqueeze(1), 0);
    const Matrix x = padded(Matrix::of(taken), dtype_, rows, weight_.columns);

    // The padding's columns are zeros, and stay so. Its rows are ignored, and so become zeros.
    const at::Tensor whole = gemm::multiply(x, weight_.t(), bias_, dtype_, {rows, weight_.rows});
    const cross_entropy::Args loss{whole.narrow(1, 0, classes_), padded(target, rows, ignore_index),
                                   args_.options.unreduced()};
    const auto [losses, softmax_stats] = call(loss);
    slice.put(losses_, losses);
    if (!grad_.defined()) return;

    cross_entropy::write_gradient({padded(slice.take(grad_), rows), loss, softmax_stats}, loss.logits);
    const Matrix of_logits = Matrix::of(whole);
    if (needed_.x) {
      slice.put(of_x_, gemm::multiply(of_logits, weight_, {}, dtype_, {rows, weight_.columns}).narrow(1, 0, width_));
    }
    if (needed_.weight) add_to_weight_gradient(of_logits.t(), x);
    if (needed_.bias) of_bias_.add_(whole.sum(0, /*keepdim=*/false, of_bias_.scalar_type()).narrow(0, 0, classes_));
  }

  void add_to_weight_gradient(const Matrix& of_logits, const Matrix& x) {
    if (!of_weight_.defined()) {
      const bool is_only_slice = multiplied_ <= rows_in_a_slice(x_.device());
      const at::ScalarType dtype = is_only_slice ? weight_gradient_dtype() : losses_.scalar_type();
      of_weight_ = gemm::multiply(of_logits, x, {}, dtype, {weight_.rows, weight_.columns});
    } else if (of_weight_.scalar_type() == dtype_) {
      of_weight_.addmm_(of_logits.tensor(), x.tensor());
    } else {
      gemm::multiply_into(Matrix::of(of_weight_), of_logits, x, /*adds=*/true);
    }
  }

  at::ScalarType weight_gradient_dtype() const { return needed_.wide_weight ? losses_.scalar_type() : dtype_; }

  at::Tensor weight_gradient() const {
    if (!of_weight_.defined()) return at::zeros({classes_, width_}, x_.options().dtype(weight_gradient_dtype()));
    const Matrix sums = Matrix::of(of_weight_.narrow(0, 0, classes_).narrow(1, 0, width_));
    return padded(sums, weight_gradient_dtype(), classes_, width_).tensor().contiguous();
  }

  const internals::WithoutAutocast without_autocast_;
  const Args args_;
  const Needed needed_;
  const at::ScalarType dtype_;
  const int64_t rows_, multiplied_, classes_, width_;
  const at::Tensor x_, target_, losses_;
  Matrix weight_{};  // padded, as `bias_` and `of_weight_` are
  at::Tensor bias_, grad_, of_x_, of_weight_, of_bias_;
};

}  // namespace

at::Tensor loss_in_slices(const Args& args) {
  check_with_storage(args);
  return SlicedLoss(args, {}, {}).run().loss;
}

GradientArgs::Result gradients_in_slices(const GradientArgs& args) {
  check_with_storage(args);
  return SlicedLoss(args.forward, args.grad, args.needed).run().result();
}

}  // namespace leanops::ops::linear_cross_entropy
