#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/ones.h>
#include <leanops/cross_entropy.h>

#include <cmath>
#include <limits>

#include "ops/common/checks.h"
#include "ops/common/devices.h"
#include "ops/common/private_op.h"
#include "ops/common/python.h"
#include "ops/common/rows.h"
#include "ops/cross_entropy/args.h"

namespace leanops::ops::cross_entropy {
namespace {

constexpr std::string_view kReductions[] = {"none", "mean", "sum"};

c10::SymInt softmax_stats_size(const Args& args) {
  return 2 * args.target.sym_numel() + 1;
}

at::Tensor is_ignored(const Args& args) {
  return args.target.eq(args.options.ignore_index);
}

at::Tensor counted_rows(const at::Tensor& target, const Options& options, at::ScalarType dtype) {
  return target.ne(options.ignore_index).sum().to(dtype);
}

/// Returns the logits in the compute type. Nothing in an ignored row has any effect.
at::Tensor counted_logits(const Args& args) {
  const Options& options = args.options;
  const at::Tensor x = args.logits.to(compute_dtype(args.logits)).masked_fill(is_ignored(args).unsqueeze(-1), 0);
  if (options.softcap != 0) return x.mul(options.scale / options.softcap).tanh().mul(options.softcap);
  return options.scale == 1 ? x : x.mul(options.scale);
}

/// From the gradient of `counted_logits` to that of the stored ones.
at::Tensor before_transform(const at::Tensor& gradient, const at::Tensor& logits, const Options& options) {
  const at::Tensor scaled = options.scale == 1 ? gradient : gradient.mul(options.scale);
  return options.softcap == 0 ? scaled : scaled.mul(logits.div(options.softcap).square().neg().add(1));
}

at::Tensor row_softmax_stats(const at::Tensor& x) {
  // amax refuses a dimension of no classes, even in no rows.
  const at::Tensor largest = x.sym_size(-1) == 0 ? x.sum(-1, /*keepdim=*/true) : x.amax(-1, /*keepdim=*/true);
  return at::cat({largest, x.sub(largest).exp().sum(-1, /*keepdim=*/true).reciprocal()}, -1);
}

at::Tensor public_op(const at::Tensor& logits, const at::Tensor& target, int64_t ignore_index,
                     std::string_view reduction, double label_smoothing) {
  return loss_of({logits, target, Options::of(Args::kOp, ignore_index, reduction, label_smoothing)});
}

/// The public op, but that bad input gets torch's own error, as it did in the stock model.
at::Tensor for_converted_models(const at::Tensor& logits, const at::Tensor& target, int64_t ignore_index,
                                std::string_view reduction, double label_smoothing) {
  try {
    return public_op(logits, target, ignore_index, reduction, label_smoothing);
  } catch (const c10::ValueError&) {
    const c10::NoGradGuard no_grad;
    at::cross_entropy_loss(logits.dim() > 2 ? logits.flatten(0, -2) : logits,
                           target.dim() > 1 ? target.flatten() : target, {}, at::Reduction::None, ignore_index,
                           label_smoothing);
    throw;
  }
}

}  // namespace

Options Options::of(const char* op, int64_t ignore_index, std::string_view reduction, double label_smoothing,
                    double scale, std::optional<double> softcap) {
  LEANOPS_CHECK_VALUE(softcap != 0, op, "softcap must be positive and finite, but got 0");
  return {ignore_index, checked_choice(op, "reduction", reduction, kReductions), label_smoothing, scale,
          softcap.value_or(0)};
}

void Options::check(const char* op) const {
  LEANOPS_CHECK_VALUE(reduction >= kNone && reduction <= kSum, op, "reduction must be a number below ",
                      std::size(kReductions), ", but got ", reduction);
  check_probability(op, label_smoothing, "label_smoothing");
  LEANOPS_CHECK_VALUE(std::isfinite(scale), op, "scale must be finite, but got ", scale);
  LEANOPS_CHECK_VALUE(std::isfinite(softcap) && softcap >= 0, op, "softcap must be positive and finite, but got ",
                      softcap);
}

c10::SymIntArrayRef Options::loss_size(const at::Tensor& target) const {
  return reduction == kNone ? target.sym_sizes() : c10::SymIntArrayRef();
}

at::Tensor Options::reduced(const at::Tensor& losses, const at::Tensor& target) const {
  if (reduction == kNone) return losses;
  return reduction == kSum ? losses.sum() : losses.sum().div(counted_rows(target, *this, losses.scalar_type()));
}

at::Tensor Options::grad_of_rows(const at::Tensor& grad, const at::Tensor& target) const {
  // With no row to count, no gradient is left to divide.
  return reduction == kMean ? grad.div(counted_rows(target, *this, grad.scalar_type()).clamp_min(1)) : grad;
}

void check_target(const char* op, const char* name, const at::Tensor& rows, const at::Tensor& target) {
  check_supported(op, "target", target);
  LEANOPS_CHECK_TYPE(target.scalar_type() == at::kLong, op, "target must be int64, but got ",
                     dtype_name(target.scalar_type()));
  ReferenceOperand(op, name, rows).check_same_device("target", target);
  LEANOPS_CHECK_VALUE(target.sym_sizes() == rows.sym_sizes().slice(0, rows.dim() - 1), op,
                      "target must have the shape of ", name, " ", rows.sym_sizes(),
                      " without the last dimension, but got ", target.sym_sizes());
}

void check_wide(const char* op, const char* name, const at::Tensor& operand, const char* wide_name,
                const at::Tensor& wide, c10::SymIntArrayRef size) {
  const at::ScalarType dtype = compute_dtype(operand);
  check_supported(op, wide_name, wide);
  ReferenceOperand(op, name, operand).check_same_device(wide_name, wide);
  LEANOPS_CHECK_TYPE(wide.scalar_type() == dtype, op, wide_name, " must be ", dtype_name(dtype), ", but got ",
                     dtype_name(wide.scalar_type()));
  LEANOPS_CHECK_VALUE(wide.sym_sizes() == size, op, wide_name, " must be ", size, ", but got ", wide.sym_sizes());
}

at::Tensor loss_of(const Args& args) {
  args.check();
  if (!python::is_distributed(args.logits)) return std::get<0>(call(args));
  // A rank has only some of the rows, so the sum and the count are left to DTensor.
  const Args unreduced{args.logits, args.target.contiguous(), args.options.unreduced()};
  return args.options.reduced(std::get<0>(call(unreduced)), args.target);
}

void Args::check() const {
  check_floating(kOp, "logits", logits);
  LEANOPS_CHECK_VALUE(logits.dim() > 0, kOp, "logits must have a dimension of classes, but it is 0-dim");
  check_target(kOp, "logits", logits, target);
  LEANOPS_CHECK_VALUE(logits.sym_size(-1) > 0 || target.sym_numel() == 0, kOp,
                      "logits must have at least one class, but got ", logits.sym_sizes());
  options.check(kOp);
}

Outputs Args::allocate() const {
  const at::TensorOptions wide = logits.options().dtype(compute_dtype(logits));
  const at::Tensor loss = at::empty_symint(options.loss_size(target), wide);
  const at::Tensor softmax_stats = at::empty_symint({softmax_stats_size(*this)}, wide);
  if (!logits.is_meta() && is_empty()) {
    // No kernel runs. As in torch, the mean of no rows is NaN.
    loss.fill_(options.reduction == kMean ? std::numeric_limits<double>::quiet_NaN() : 0);
    softmax_stats.fill_(options.reduction == kMean ? 0 : 1);
  }
  return {loss, softmax_stats, {}};
}

Args::Result Args::definition() const {
  const at::Tensor ignored = is_ignored(*this), x = counted_logits(*this), log_softmax = x.log_softmax(-1);
  at::Tensor losses = log_softmax.gather(-1, target.masked_fill(ignored, 0).unsqueeze(-1)).squeeze(-1);
  if (const double smoothing = options.label_smoothing; smoothing != 0) {
    losses = losses.mul(1 - smoothing).add(log_softmax.mean(-1).mul(smoothing));
  }
  const at::Tensor divisor =
      options.reduction == kMean ? counted_rows(target, options, x.scalar_type()) : at::ones({}, x.options());
  return {
      options.reduced(losses.neg().masked_fill(ignored, 0), target),
      at::cat({row_softmax_stats(x.detach()).masked_fill(ignored.unsqueeze(-1), 0).flatten(), divisor.unsqueeze(0)})};
}

Args Args::as_rows() const {
  return {leanops::as_rows(logits, 3), with_rank_up_to(target, 2), options};
}

bool Args::bypasses_dispatcher() const {
  return !internals::is_watched() && is_kernel_readable(logits) && is_kernel_readable(target) && !is_empty();
}

CopyingArgs::Result CopyingArgs::run() const {
  const Args& args = *this;
  if (!bypasses_dispatcher()) {
    auto [loss, softmax_stats] = call(args);
    return {std::move(loss), internals::is_tracing() ? at::Tensor() : logits.clone(), std::move(softmax_stats)};
  }
  check_with_storage(args);
  Outputs out = allocate();
  out.copy = at::empty(logits.sizes(), logits.options());
  if constexpr (kWithCuda) {
    if (logits.is_cuda()) forward_on_cuda(args, out);
  }
  if (logits.is_cpu()) forward_on_cpu(args, out);
  return {std::move(out.loss), std::move(out.copy), std::move(out.softmax_stats)};
}

void BackwardArgs::check() const {
  forward.check();
  check_wide(kOp, "logits", forward.logits, "the gradient", grad, forward.options.loss_size(forward.target));
  check_wide(kOp, "logits", forward.logits, "softmax_stats", softmax_stats, {softmax_stats_size(forward)});
}

// A second derivative must flow through the softmax, so this works it out again.
at::Tensor BackwardArgs::definition() const {
  const at::Tensor x = counted_logits(forward);
  const double smoothing = forward.options.label_smoothing;
  const at::Tensor classes = at::arange(x.sym_size(-1), forward.target.options());
  const at::Tensor one_hot = forward.target.unsqueeze(-1).eq(classes).to(x.scalar_type());
  const at::Tensor labels = one_hot.mul(1 - smoothing).add(one_hot.mean(-1, /*keepdim=*/true).mul(smoothing));
  const at::Tensor upstream = forward.options.grad_of_rows(grad, forward.target).unsqueeze(-1);
  const at::Tensor gradient = before_transform(x.softmax(-1).sub(labels).mul(upstream), x, forward.options);
  return gradient.masked_fill(is_ignored(forward).unsqueeze(-1), 0).to(forward.logits.scalar_type());
}

BackwardArgs BackwardArgs::as_rows() const {
  return {with_rank_up_to(grad, 2), forward.as_rows(), softmax_stats.contiguous()};
}

void write_gradient(const BackwardArgs& args, const at::Tensor& out) {
  check_with_storage(args);
  if constexpr (kWithCuda) {
    if (out.is_cuda()) backward_on_cuda(args, out);
  }
  if (out.is_cpu()) backward_on_cpu(args, out);
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_composite(library,
                   torch::schema("cross_entropy(Tensor logits, Tensor target, *, int ignore_index=-100, "
                                 "str reduction=\"mean\", float label_smoothing=0.0) -> Tensor"),
                   TORCH_FN(public_op));
  define_composite(library,
                   torch::schema("_cross_entropy_for_convert(Tensor logits, Tensor target, *, int ignore_index=-100, "
                                 "str reduction=\"mean\", float label_smoothing=0.0) -> Tensor"),
                   TORCH_FN(for_converted_models));
  define_private<Args>(library);
  define_private<BackwardArgs>(library);
}

}  // namespace leanops::ops::cross_entropy

at::Tensor leanops::cross_entropy(const at::Tensor& logits, const at::Tensor& target,
                                  const CrossEntropyOptions& options) {
  static const auto op = find_op<decltype(ops::cross_entropy::public_op)>("leanops::cross_entropy");
  return op.call(logits, target, options.ignore_index(), options.reduction(), options.label_smoothing());
}
