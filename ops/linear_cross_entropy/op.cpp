#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <leanops/linear_cross_entropy.h>

#include "ops/common/checks.h"
#include "ops/common/devices.h"
#include "ops/common/private_op.h"
#include "ops/common/python.h"
#include "ops/common/rows.h"
#include "ops/cuda/generator.h"
#include "ops/linear_cross_entropy/args.h"

namespace leanops::ops::linear_cross_entropy {
namespace {

constexpr const char* kOp = Args::kOp;

/// Checks all but whether the dtypes agree, which they need only do once they have been cast.
void check_operands(const Args& args) {
  const auto& [x, weight, target, bias, counted_rows, options] = args;
  const ReferenceOperand reference(kOp, "x", x);
  LEANOPS_CHECK_VALUE(x.dim() > 0, kOp, "x must have a dimension to multiply along, but it is 0-dim");
  check_floating(kOp, "weight", weight);
  reference.check_same_device("weight", weight);
  LEANOPS_CHECK_VALUE(weight.dim() == 2 && weight.sym_size(1) == x.sym_size(-1), kOp, "weight must be [classes, ",
                      x.sym_size(-1), "] for x of shape ", x.sym_sizes(), ", but got ", weight.sym_sizes());
  cross_entropy::check_target(kOp, "x", x, target);
  LEANOPS_CHECK_VALUE(weight.sym_size(0) > 0 || target.sym_numel() == 0, kOp,
                      "weight must have at least one class, but got ", weight.sym_sizes());
  if (bias) {
    check_supported(kOp, "bias", *bias);
    reference.check_same_device("bias", *bias);
    ReferenceOperand(kOp, "weight", weight).check_runs_along("bias", *bias, 0);
  }
  options.check(kOp);
}

/// Nothing in an ignored row has any effect, not even NaN.
at::Tensor counted_x(const Args& args) {
  return args.x.masked_fill(args.target.eq(args.options.ignore_index).unsqueeze(-1), 0);
}

cross_entropy::Args on_whole_logits(const Args& args, const at::Tensor& x) {
  return {at::linear(x, args.weight, args.bias), args.target, args.options};
}

/// A transform, a DTensor or a weight with a matmul of its own needs to see torch's GEMM.
bool may_slice(const Args& args) {
  if (internals::is_transforming() || any_tensor(args, python::is_distributed)) return false;
  return internals::is_tracing() || args.x.is_meta() || all_are_direct(args);
}

/// Such logits are smaller than the weight's gradient, and their GEMMs too short to repay slicing.
bool has_few_rows(const Args& args) {
  const int64_t few = args.x.is_cpu() ? 16 : 512;
  return args.target.numel() <= std::min(few, args.x.size(-1) / 4);
}

/// Finding them waits for a GPU, which a capture forbids and small GEMMs do not repay.
bool skips_ignored_rows(const Args& args) {
  if constexpr (kWithCuda) {
    constexpr double kFewestMultiplies = 0x1p35;
    const double multiplies = static_cast<double>(args.target.numel()) * static_cast<double>(args.weight.numel());
    if (args.x.is_cuda()) return multiplies >= kFewestMultiplies && !cuda::is_capturing(args.x.device());
  }
  return true;
}

at::Tensor public_op(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& target,
                     const OptionalTensor& bias, int64_t ignore_index, std::string_view reduction,
                     double label_smoothing, double scale, std::optional<double> softcap) {
  const auto options = cross_entropy::Options::of(kOp, ignore_index, reduction, label_smoothing, scale, softcap);
  Args args{x, weight, target, if_defined(bias), std::nullopt, options};
  check_operands(args);
  for_each_tensor(args, [](const at::Tensor& t, size_t position) { check_storage(kOp, Args::kSchema, position, t); });
  args.x = internals::autocast(x);
  args.weight = internals::autocast(weight);
  const internals::WithoutAutocast guard;
  if (args.bias) args.bias = args.bias->to(args.x.scalar_type());
  args.check();

  const bool is_eager = all_are_direct(args);
  if (is_eager && target.is_cpu()) {
    cross_entropy::check_classes(kOp, target.resolve_neg(), weight.size(0), ignore_index);
  }
  if (!may_slice(args) || (is_eager && has_few_rows(args))) {
    return cross_entropy::loss_of(on_whole_logits(args, counted_x(args)));
  }
  if (is_eager && skips_ignored_rows(args)) args = args.with_counted_rows();
  return call(args);
}

}  // namespace

void Args::check() const {
  check_operands(*this);
  for (const auto& [name, operand] : {std::pair{"weight", weight}, {"bias", bias.value_or(x)}}) {
    LEANOPS_CHECK_TYPE(operand.scalar_type() == x.scalar_type(), kOp, name, " must be ", dtype_name(x.scalar_type()),
                       " like x, but got ", dtype_name(operand.scalar_type()));
  }
  if (!counted_rows) return;
  check_supported(kOp, "counted_rows", *counted_rows);
  ReferenceOperand(kOp, "x", x).check_same_device("counted_rows", *counted_rows);
  LEANOPS_CHECK_TYPE(counted_rows->scalar_type() == at::kLong, kOp, "counted_rows must be int64, but got ",
                     dtype_name(counted_rows->scalar_type()));
  LEANOPS_CHECK_VALUE(counted_rows->dim() == 1 && counted_rows->sym_size(0) <= target.sym_numel(), kOp,
                      "counted_rows must list at most ", target.sym_numel(), " rows, but its shape is ",
                      counted_rows->sym_sizes());
}

Args Args::with_counted_rows() const {
  Args args = *this;
  if (!counted_rows) args.counted_rows = target.ne(options.ignore_index).flatten().nonzero().flatten();
  return args;
}

at::Tensor Args::definition() const {
  return std::get<0>(on_whole_logits(*this, counted_x(*this)).definition());
}

void GradientArgs::check() const {
  forward.check();
  cross_entropy::check_wide(kOp, "x", forward.x, "the gradient", grad, forward.options.loss_size(forward.target));
  LEANOPS_CHECK_VALUE(forward.bias || !needed.bias, kOp, "for_bias needs a bias, but got none");
}

Outputs GradientArgs::allocate() const {
  const auto gradient = [&](bool is_needed, const at::Tensor& like, bool is_wide = false) {
    return is_needed ? at::empty_symint(like.sym_sizes(), is_wide ? forward.wide() : like.options()) : at::Tensor();
  };
  return {forward.allocate(), gradient(needed.x, forward.x),
          gradient(needed.weight, forward.weight, needed.wide_weight),
          gradient(needed.bias, or_undefined(forward.bias))};
}

GradientArgs::Result GradientArgs::definition() const {
  const auto as_matrix = [](const at::Tensor& t) {
    return t.reshape_symint({row_count(t.sym_sizes()), t.sym_size(-1)});
  };
  const at::Tensor x = counted_x(forward);
  const cross_entropy::Args whole = on_whole_logits(forward, x);
  const auto [loss, softmax_stats] = whole.definition();
  const at::Tensor of_logits = cross_entropy::BackwardArgs{grad, whole, softmax_stats}.definition();
  Outputs out{loss, {}, {}, {}};
  if (needed.x) out.x = of_logits.matmul(forward.weight);
  if (needed.weight) out.weight = as_matrix(of_logits).t().mm(as_matrix(x));
  if (needed.weight && needed.wide_weight) out.weight = out.weight.to(compute_dtype(x));
  if (needed.bias) out.bias = summed_along(of_logits, -1, x.scalar_type());
  return out.result();
}

Outputs GradientArgs::outputs() const {
  Result results = call(*this);
  auto next = results.begin();
  const auto take = [&](bool is_given) { return is_given ? std::move(*next++) : at::Tensor(); };
  return {take(true), take(needed.x), take(needed.weight), take(needed.bias)};
}

// The gradients of a reduced loss are known up to one factor, so backward need not make the logits again. But float16
// needs that factor first, or small probabilities would underflow whatever the loss scale.
TrainingArgs::Result TrainingArgs::run() const {
  Args args = *this;
  if (options.reduction == cross_entropy::kNone || x.scalar_type() == at::kHalf) return {call(args)};
  // The mean's count is part of that factor too. Rounded to 16 bits, it would put one error in every row.
  args.options = options.unreduced();
  // A sum over several slices is rounded as backward rescales it, which spares a pass.
  const bool has_sum = counted_rows && counted_rows->sym_size(0) > rows_in_a_slice(x.device());
  const Needed needed{x.requires_grad(), weight.requires_grad(), bias && bias->requires_grad(), has_sum};
  Outputs out = GradientArgs{at::ones_symint(target.sym_sizes(), wide()), args, needed}.outputs();
  return {options.reduced(out.loss, target), std::move(out.x), std::move(out.weight), std::move(out.bias)};
}

at::Tensor rescaled(const at::Tensor& gradient, const at::Tensor& upstream, at::ScalarType dtype) {
  return gradient.to(upstream.scalar_type()).mul(upstream).masked_fill(gradient.eq(0), 0).to(dtype);
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_composite(library,
                   torch::schema("linear_cross_entropy(Tensor x, Tensor weight, Tensor target, Tensor? bias=None, *, "
                                 "int ignore_index=-100, str reduction=\"mean\", float label_smoothing=0.0, "
                                 "float scale=1.0, float? softcap=None) -> Tensor"),
                   TORCH_FN(public_op));
  define_private<Args>(library);
  define_private<GradientArgs>(library);
}

}  // namespace leanops::ops::linear_cross_entropy

at::Tensor leanops::linear_cross_entropy(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& target,
                                         const OptionalTensor& bias, const LinearCrossEntropyOptions& options) {
  static const auto op = find_op<decltype(ops::linear_cross_entropy::public_op)>("leanops::linear_cross_entropy");
  return op.call(x, weight, target, if_defined(bias), options.ignore_index(), options.reduction(),
                 options.label_smoothing(), options.scale(), options.softcap());
}
