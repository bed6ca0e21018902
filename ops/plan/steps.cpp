// How each step runs that has no file of its own, and the rules of those that are no op.

#include <ATen/ops/cat.h>

#include "autograd/bias_dropout_add.h"
#include "autograd/gated.h"
#include "autograd/linear.h"
#include "autograd/norm.h"
#include "autograd/rotary.h"
#include "ops/bias_dropout_add_norm/args.h"
#include "ops/common/checks.h"
#include "ops/packing/take_rows.h"
#include "ops/plan/run.h"
#include "ops/rotary/normed.h"

namespace leanops::ops::plan {
namespace {

/// The rule of a private op.
template <class Function>
struct OpRule : Function {
  static typename Function::Result by_ops(const typename Function::Args& args) { return call(args); }
};

/// Its results but the first are only for backward.
struct LinearRule : autograd::Linear {
  static Result by_ops(const Args& args) { return {args.definition()}; }
};

/// Whether the fused norm's backward can add this gradient of its input, as it does that of `total`.
bool can_add(const at::Tensor* pending, const at::Tensor& rstd_mean) {
  return pending->defined() && (!is_double(*pending) || is_double(rstd_mean));
}

struct NormRule : OpRule<autograd::LoneNorm> {
  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& wanted, at::Tensor* pending) {
    if (!can_add(pending, saved.rstd_mean) || !saved.weight || saved.weight_offset != 0) {
      return autograd::LoneNorm::gradients(std::move(saved), grads, wanted);
    }
    // To the fused norm, x is a residual to which nothing was added.
    const bias_dropout_add_norm::BackwardArgs fused{
        {}, {}, saved.x, saved.rstd_mean, *saved.weight, {}, saved.eps, {}, {}, {}, {}, {}, {}};
    const std::array of_fused{GradDtype(), GradDtype(), wanted[0], wanted[1], wanted[2]};
    const variable_list all =
        bias_dropout_add_norm::gradients(fused, grads[0], std::exchange(*pending, {}), {}, of_fused);
    return {all.begin() + 2, all.end()};
  }
};

struct AddNormArgs : bias_dropout_add_norm::WithCopyArgs {
  /// normed, total, any copy of normed, and the rstd and mean.
  using Result = std::array<at::Tensor, 4>;

  Result run() const {
    if (!can_copy()) return definition();
    auto [normed, sum, rstd_mean, copy] = call<WithCopyArgs>(*this);
    return {std::move(normed), std::move(sum), std::move(copy), std::move(rstd_mean)};
  }

  Result definition() const {
    auto [normed, sum, rstd_mean] = call<bias_dropout_add_norm::Args>(*this);
    return {std::move(normed), std::move(sum), {}, std::move(rstd_mean)};
  }
};

struct AddNormRule : StepRule<AddNormArgs, 3> {
  using Saved = bias_dropout_add_norm::BackwardArgs;

  static Saved saved(const Args& args, const Result& result) { return Saved::after(args, result[1], result[3]); }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& wanted, at::Tensor* pending) {
    const bool total_is_x = !saved.mask.drops() && !wanted[1] && !wanted[2];
    const bool adds = total_is_x && !grads[1].defined() && can_add(pending, saved.rstd_mean);
    const at::Tensor grad_total = adds ? std::exchange(*pending, {}) : grads[1];
    return bias_dropout_add_norm::gradients(std::move(saved), grads[0], grad_total, grads[2], wanted);
  }
};

struct HalvesArgs {
  using Result = at::Tensor;

  at::Tensor x;
  bool gate_first;
  Mask mask;
  int64_t activation;

  auto fields() { return std::tie(x); }
  at::Tensor run() const { return definition(); }
  at::Tensor definition() const {
    const gated::Halves halves(x, gate_first);
    return call(gated::Args{halves.gate, halves.up, mask, activation});
  }
};

struct HalvesRule : StepRule<HalvesArgs> {
  using Saved = gated::HalvesBackwardArgs;

  static Saved saved(const Args& args, const at::Tensor& /*y*/) {
    return {{}, args.x, args.gate_first, args.mask, args.activation};
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& /*wanted*/) {
    saved.grad = grads[0];
    return {call(saved)};
  }
};

struct NormedRotaryRule : StepRule<rotary::NormedArgs, 2> {
  using Saved = Args;

  static Saved saved(const Args& args, const Result& /*result*/) { return args; }

  static variable_list gradients(const Saved& saved, const variable_list& grads, const Wanted& wanted) {
    const auto [query, key, query_weight, key_weight] = saved.gradients({grads[0], grads[1]}, wanted[4], wanted[5]);
    return {query, key, {}, {}, query_weight, key_weight};
  }
};

struct TakeRowsRule {
  using Args = packing::Args;
  using Saved = Args;
  using Result = at::Tensor;
  static constexpr size_t kDifferentiable = 1;

  static Result run(const Args& args) { return autograd::call_below_autograd(args); }
  static Result by_ops(const Args& args) { return call(args); }
  static Saved saved(const Args& args, const Result& /*y*/) {
    return {{}, args.rows, args.inverse, args.checks_gradient};
  }

  static variable_list gradients(const Saved& saved, const variable_list& grads, const Wanted& /*wanted*/) {
    return {saved.gradient(grads[0])};
  }
};

/// What backward needs of a step that saves no tensor.
struct Numbers {
  at::SymDimVector values;

  static auto fields() { return std::tie(); }
};

/// Gives a view that was made below autograd an identity of its own, and its base's count of writes.
at::Tensor tracked(const at::Tensor& view, const at::Tensor& base) {
  at::Tensor own = view.is_same(base) ? view.alias() : view;
  if (own.is_alias_of(base)) internals::count_writes_together(own, base);
  return own;
}

struct CastArgs {
  using Result = at::Tensor;

  at::Tensor x;
  at::ScalarType dtype;

  auto fields() { return std::tie(x); }
  at::Tensor run() const { return definition(); }
  at::Tensor definition() const { return cast_copy(x, dtype); }
};

struct CastRule : StepRule<CastArgs> {
  using Saved = Numbers;

  static Saved saved(const Args& /*args*/, const at::Tensor& /*y*/) { return {}; }
  static variable_list gradients(const Saved& /*saved*/, const variable_list& grads, const Wanted& /*wanted*/) {
    return grads;
  }
};

struct ReshapeArgs {
  using Result = at::Tensor;

  at::Tensor x;
  c10::SymIntArrayRef sizes;

  auto fields() { return std::tie(x); }
  at::Tensor run() const { return tracked(definition(), x); }
  at::Tensor definition() const { return x.reshape_symint(sizes); }
};

struct ReshapeRule : StepRule<ReshapeArgs> {
  using Saved = Numbers;

  static Saved saved(const Args& args, const at::Tensor& /*y*/) { return {at::SymDimVector(args.x.sym_sizes())}; }
  static variable_list gradients(const Saved& saved, const variable_list& grads, const Wanted& /*wanted*/) {
    return {grads[0].reshape_symint(saved.values)};
  }
};

struct PermuteArgs {
  using Result = at::Tensor;

  at::Tensor x;
  at::IntArrayRef dims;

  auto fields() { return std::tie(x); }
  at::Tensor run() const { return tracked(definition(), x); }
  at::Tensor definition() const { return x.permute(dims); }
};

struct PermuteRule : StepRule<PermuteArgs> {
  using Saved = Numbers;

  static Saved saved(const Args& args, const at::Tensor& y) {
    Saved inverse{at::SymDimVector(y.dim())};
    for (int64_t dim = 0; dim < y.dim(); ++dim) inverse.values[c10::maybe_wrap_dim(args.dims[dim], y.dim())] = dim;
    return inverse;
  }
  static variable_list gradients(const Saved& saved, const variable_list& grads, const Wanted& /*wanted*/) {
    return {grads[0].permute(C10_AS_INTARRAYREF_SLOW(c10::SymIntArrayRef(saved.values)))};
  }
};

struct SplitArgs {
  using Result = std::array<at::Tensor, 2>;

  at::Tensor x;
  int64_t dim, at;

  auto fields() { return std::tie(x); }
  Result run() const {
    const auto [first, second] = definition();
    return {tracked(first, x), tracked(second, x)};
  }
  Result definition() const {
    const std::vector<at::Tensor> parts = x.split_with_sizes_symint({at, x.sym_size(dim) - at}, dim);
    return {parts[0], parts[1]};
  }
};

struct SplitRule : StepRule<SplitArgs, 2> {
  struct Saved {
    int64_t dim;
    std::array<int64_t, 2> widths;

    static auto fields() { return std::tie(); }
  };

  static Saved saved(const Args& args, const Result& parts) {
    const int64_t dim = c10::maybe_wrap_dim(args.dim, args.x.dim());
    return {dim, {parts[0].size(dim), parts[1].size(dim)}};
  }

  static variable_list gradients(const Saved& saved, variable_list grads, const Wanted& /*wanted*/) {
    for (size_t part = 0; part < grads.size(); ++part) {
      if (grads[part].defined()) continue;
      at::SymDimVector sizes(grads[1 - part].sym_sizes());
      sizes[saved.dim] = saved.widths[part];
      grads[part] = grads[1 - part].new_zeros_symint(sizes);
    }
    return {at::cat(grads, saved.dim)};
  }
};

Tensors tensors_of(const List<In>& operands, const Run& run) {
  Tensors tensors;
  for (const In operand : operands) tensors.push_back(run[operand]);
  return tensors;
}

at::Tensor normed(const norm::Args& args, Run& run) {
  args.check();
  return std::get<0>(run.apply<NormRule>(args));
}

}  // namespace

at::Tensor Run::cast(const at::Tensor& x, at::ScalarType dtype) {
  return x.scalar_type() == dtype ? x : apply<CastRule>({x, dtype});
}

at::Tensor Run::reshape(const at::Tensor& x, c10::SymIntArrayRef sizes) {
  return apply<ReshapeRule>({x, sizes});
}

at::Tensor Run::permute(const at::Tensor& x, at::IntArrayRef dims) {
  return apply<PermuteRule>({x, dims});
}

void run_step(const Linear& step, Run& run) {
  linear::Args args{{run[step.x], tensors_of(step.weights, run)},
                    tensors_of(step.biases, run),
                    run.optional(step.residual),
                    step.activation,
                    {},
                    /*may_save_bias=*/false};
  args.check();
  LEANOPS_CHECK_VALUE(step.weights.size() == 1 || step.activation == Activation::kNone, linear::kOp,
                      "an activation needs a single weight, but got ", step.weights.size());
  args.mask = run.mask(linear::kOp, run.draw_of(step.dropout), args.gemm.x, args.gemm.shape());
  args.gemm.is_unread = step.activation == Activation::kNone && run.is_unread({args.gemm.x, args.gemm.weights[0]});
  run.set(step.y, run.apply<LinearRule>(args)[0]);
}

void run_step(const BiasDropoutAdd& step, Run& run) {
  bias_dropout_add::Args args{
      run[step.x], run.optional(step.bias), run.optional(step.residual), {}, static_cast<int64_t>(step.activation)};
  args.check();
  args.mask = run.mask(bias_dropout_add::Args::kOp, run.draw_of(step.dropout), args.x, args.x.sym_sizes());
  run.set(step.y, run.apply<OpRule<autograd::BiasDropoutAdd>>(args));
}

void run_step(const LoneNorm& step, Run& run) {
  const auto& [weight, bias, centred, eps, offset, dtype] = step.norm;
  run.set(step.y, normed({run[step.x], run.optional(weight), run.optional(bias), centred, eps, offset,
                          static_cast<int64_t>(dtype)},
                         run));
}

void run_step(const AddNorm& step, Run& run) {
  const auto& [weight, bias, centred, eps, offset, dtype] = step.norm;
  const at::Tensor& x = run[step.x];
  AddNormArgs args{{{{x, run.optional(step.bias), run.optional(step.residual), {}, 0},
                     run[weight],
                     run.optional(bias),
                     centred,
                     eps,
                     static_cast<int64_t>(dtype)},
                    static_cast<int64_t>(dtype)}};
  args.Args::check();
  if (step.for_gemms.slot != kNoSlot) args.copy_dtype_id = static_cast<int64_t>(internals::autocast_dtype(x));
  args.total.mask = run.mask(AddNormArgs::kOp, run.draw_of(step.dropout), x, x.sym_sizes());
  auto [result, total, copy, rstd_mean] = run.apply<AddNormRule>(args);
  run.set(step.for_gemms, copy.defined() ? copy : result);
  run.set(step.normed, std::move(result));
  run.set(step.total, std::move(total));
}

void run_step(const Gate& step, Run& run) {
  const at::Tensor& gate = run[step.gate];
  const auto activation = static_cast<int64_t>(step.activation);
  const Draw draw = run.draw_of(step.dropout);
  if (!step.up.is_given()) {
    const c10::SymDimVector size = gated::checked_half_size(gate);
    check_storage(gated::Args::kOp, "x", gate);
    const Mask mask = run.mask(gated::Args::kOp, draw, gate, size);
    return run.set(step.y, run.apply<HalvesRule>({gate, step.gate_first, mask, activation}));
  }
  gated::Args args{gate, run[step.up], {}, activation};
  args.check();
  args.mask = run.mask(gated::Args::kOp, draw, gate, gate.sym_sizes());
  run.set(step.y, run.apply<OpRule<autograd::Gated>>(args));
}

void run_step(const Rope& step, Run& run) {
  const RopeOptions& rope = step.rope;
  rotary::NormedArgs args{
      {run[step.query], run[step.key], run[rope.cos], run[rope.sin], rope.interleaved, /*transposed=*/false},
      {run.optional(rope.query_weight), run.optional(rope.key_weight), rope.eps, rope.weight_offset}};
  const rotary::HeadNorms& norms = args.norms;
  const bool has_norms = norms.query_weight || norms.key_weight;
  has_norms ? args.check() : args.Args::check();
  const bool is_fused = norms.query_weight && norms.key_weight && args.has_kernel() && !args.cos.requires_grad() &&
                        !args.sin.requires_grad();
  if (has_norms && !is_fused) {
    args.query = normed(rotary::norm_of(args.query, norms.query_weight, norms), run);
    args.key = normed(rotary::norm_of(args.key, norms.key_weight, norms), run);
  }
  auto [query, key] = is_fused ? run.apply<NormedRotaryRule>(args) : run.apply<OpRule<autograd::Rotary>>(args);
  run.set(step.rotated_query, std::move(query));
  run.set(step.rotated_key, std::move(key));
}

void run_step(const Cast& step, Run& run) {
  check_floating("plan", "x", run[step.x]);
  check_floating("plan", "dtype", step.dtype);
  run.set(step.y, run.apply<CastRule>({run[step.x], step.dtype}));
}

void run_step(const TakeRows& step, Run& run) {
  run.set(step.y, run.apply<TakeRowsRule>({run[step.x], run[step.rows], run[step.inverse], step.checks_gradient}));
}

void run_step(const Reshape& step, Run& run) {
  at::SymDimVector sizes;
  for (const Number size : step.sizes) sizes.emplace_back(run[size]);
  run.set(step.y, run.reshape(run[step.x], sizes));
}

void run_step(const Permute& step, Run& run) {
  run.set(step.y, run.permute(run[step.x], step.dims));
}

void run_step(const Split& step, Run& run) {
  auto [first, second] = run.apply<SplitRule>({run[step.x], step.dim, step.at});
  run.set(step.first, std::move(first));
  run.set(step.second, std::move(second));
}

}  // namespace leanops::ops::plan
