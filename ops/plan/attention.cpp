// How the two steps of attention run. Only torch's kernels for the GPU, and the definition, cannot go on the tape.

#include <ATen/ops/zeros.h>

#include "ops/common/checks.h"
#include "ops/plan/run.h"
#include "ops/scaled_dot_product_attention/request.h"
#include "ops/scaled_dot_product_attention/rotated_heads.h"

namespace leanops::ops::plan {
namespace {

using attention::HeadLayout;
using attention::Kernel;
using attention::Operands;
using attention::Request;
using attention::Rotation;

/// The flash kernels' backward reads their result. If that leaves the plan, the caller may edit it, so it is made
/// again.
template <class OpArgs>
struct WithResult : OpArgs {
  bool is_output;

  OptionalTensor to_save(const attention::Args& args, const at::Tensor& result) const {
    return attention::has_flash_kernel(args) && !is_output ? result : OptionalTensor();
  }
};

struct AttentionRule {
  using Args = WithResult<attention::Args>;
  using Result = Args::Result;
  using Saved = attention::BackwardArgs;
  static constexpr size_t kDifferentiable = 1;

  static Result run(const Args& args) { return autograd::call_below_autograd<attention::Args>(args); }

  static Saved saved(const Args& args, const Result& result) {
    const auto& [output, logsumexp] = result;
    return {args, {}, logsumexp, {}, {}, {}, {}, args.to_save(args, output)};
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& wanted) {
    return attention::gradients(std::move(saved), grads[0], wanted);
  }
};

/// torch's fused kernel for the CPU. Like that, it has no second derivative.
struct TorchsArgs {
  using Result = std::tuple<at::Tensor, at::Tensor>;

  at::Tensor query, key, value;
  OptionalTensor attn_mask;
  bool is_causal;
  std::optional<double> scale;

  auto fields() { return std::tie(query, key, value, attn_mask); }
  Result run() const { return definition(); }
  Result definition() const { return internals::cpu_attention(query, key, value, attn_mask, is_causal, scale); }
};

struct TorchsRule : StepRule<TorchsArgs> {
  struct Saved : TorchsArgs {
    at::Tensor output, logsumexp;

    auto fields() { return std::tuple_cat(TorchsArgs::fields(), std::tie(output, logsumexp)); }
  };

  static Saved saved(const Args& args, const Result& result) {
    return {args, std::get<0>(result), std::get<1>(result)};
  }

  static variable_list gradients(const Saved& saved, const variable_list& grads, const Wanted& /*wanted*/) {
    const auto [query, key, value] =
        internals::cpu_attention_backward(grads[0], saved.query, saved.key, saved.value, saved.output, saved.logsumexp,
                                          saved.attn_mask, saved.is_causal, saved.scale);
    return {query, key, value};
  }
};

struct PackedRule {
  using Args = WithResult<attention::PackedArgs>;
  using Result = Args::Result;
  using BackwardArgs = attention::PackedBackwardArgs;
  static constexpr size_t kDifferentiable = 2;

  struct Saved : BackwardArgs {
    Rotation rotation;

    auto fields() { return std::tuple_cat(BackwardArgs::fields(), std::tie(rotation.cos, rotation.sin)); }
  };

  static Result run(const Args& args) {
    const internals::BelowAutograd guard;
    return args.run();
  }

  static Saved saved(const Args& args, const Result& result) {
    const auto& [output, rotated, logsumexp] = result;
    const attention::Args& split = args.split;
    return {{{},
             rotated.defined() ? rotated : args.packed,
             split.attn_mask,
             split.padding,
             logsumexp,
             args.to_save(split, output),
             split.mask,
             split.is_causal,
             split.given_scale,
             args.layout,
             {},
             split.masking,
             split.sequences},
            args.rotation};
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& wanted) {
    variable_list results{grads[1]};
    if (grads[0].defined()) {
      saved.grad = grads[0];
      saved.mask_dtype = wanted[1];
      results = call<BackwardArgs>(saved);
      if (grads[1].defined()) results[0] = results[0].add(grads[1]);
    }
    if (saved.rotation.cos) {
      const bool is_ours = !grads[1].defined() && !c10::GradMode::is_enabled() && leanops::is_direct(results[0]);
      results[0] = saved.rotation.applied(results[0], saved.layout, /*transposed=*/true, /*in_place=*/is_ours);
    }
    return results;
  }
};

struct HeadsRule : StepRule<attention::RotatedHeadsArgs, 3> {
  using Saved = Args;

  static Saved saved(Args args, const Result& /*result*/) {
    if (!args.rotation.has_norms()) args.packed.reset();
    return args;
  }

  static variable_list gradients(const Saved& saved, const variable_list& grads, const Wanted& wanted) {
    return saved.gradients(grads, wanted[1], wanted[2]);
  }
};

/// Without dropout torch picks cuDNN, which takes a third of a second to plan for each new length, and then a fifth
/// less time than our kernels on long rows. Long, round lengths are few.
bool repays_planning(const AttentionOptions& options, const c10::SymInt& length) {
  constexpr int64_t kShortest = 1024, kStep = 512;
  return !options.mask.is_given() && !options.padding.is_given() && length >= kShortest && length % kStep == 0;
}

/// Under autocast torch's function runs in the lower precision, additive mask included.
at::Tensor autocast(const at::Tensor& x, Run& run) {
  return x.defined() ? run.cast(x, internals::autocast_dtype(x)) : x;
}

attention::Sequences sequences_of(const Sequences& given, const Run& run) {
  attention::Sequences sequences{{run.optional(given.query_offsets), run.optional(given.query_starts)},
                                 {run.optional(given.key_offsets), run.optional(given.key_starts)},
                                 {}};
  if (sequences.are_given()) sequences.padded_lengths = std::vector<c10::SymInt>{run[given.max_q], run[given.max_k]};
  return sequences;
}

/// One that has no query, key or value yet. Attention that is written out by hand adds its bias in whatever dtype that
/// has.
Request request_of(const AttentionOptions& options, const Draw& draw, Run& run) {
  const at::Tensor& mask = run[options.mask];
  return {{{},
           {},
           {},
           if_defined(options.is_decomposed ? mask : autocast(mask, run)),
           run.optional(options.padding),
           sequences_of(options.sequences, run)},
          draw.p,
          run[options.is_causal] != 0,
          options.scale,
          /*enable_gqa=*/false,
          draw.key,
          draw.generator,
          draw.window(),
          /*prefers_flash=*/true,
          {options.fill, options.is_decomposed}};
}

/// Gives the masks the weights' rank by steps, so that `aligned` has no view to make of them.
void raise_ranks(Operands& operands, size_t rank, Run& run) {
  for (OptionalTensor* mask : {&operands.attn_mask, &operands.padding}) {
    if (!*mask || static_cast<size_t>((*mask)->dim()) == rank) continue;
    at::SymDimVector sizes(rank - (*mask)->dim(), 1);
    sizes.append((*mask)->sym_sizes().begin(), (*mask)->sym_sizes().end());
    *mask = run.reshape(**mask, sizes);
  }
}

bool needs_no_broadcast(const Request& request, c10::SymIntArrayRef weights_shape) {
  const Operands& operands = request.operands;
  const size_t rank = weights_shape.size();
  const at::SymDimVector sizes = attention::with_operands_batch(operands, weights_shape);
  const auto has_its_leading = [&](const at::Tensor& x, size_t own) {
    return x.sym_sizes().size() == rank &&
           x.sym_sizes().slice(0, rank - own) == c10::SymIntArrayRef(sizes).slice(0, rank - own);
  };
  return rank > 2 && has_its_leading(operands.query, 2) && has_its_leading(operands.key, 3) &&
         has_its_leading(operands.value, 3);
}

/// Null unless torch's function would run its fused kernel for the CPU.
std::optional<TorchsArgs> for_torchs_cpu_kernel(const Request& request) {
  const auto& [query, key, value, given_mask, padding, sequences] = request.operands;
  if (!query.is_cpu() || request.dropout_p > 0 || sequences.are_given() || (given_mask && given_mask->requires_grad()))
    return std::nullopt;
  OptionalTensor mask = attention::mask_for_torch(request);
  if (!internals::runs_cpu_attention(query, key, value, mask, request.is_causal, request.enable_gqa))
    return std::nullopt;
  if (mask && !mask->is_floating_point()) mask = at::zeros({}, query.options()).where(*mask, -INFINITY);
  return TorchsArgs{query, key, value, mask, request.is_causal, request.scale};
}

at::Tensor attend(Request request, const Draw& draw, Out y, Run& run) {
  if (!run.is_direct()) return attention::answer(request);
  const auto [shape, facts, kernel] = attention::checked_choice(request);
  Operands& operands = request.operands;
  if (kernel != Kernel::kTorch && kernel != Kernel::kMath && needs_no_broadcast(request, shape)) {
    raise_ranks(operands, shape.size(), run);
    Mask mask = run.mask(attention::kOp, draw, operands.query, shape);
    return std::get<0>(run.record<AttentionRule>(
        {{operands, std::move(mask), request.is_causal, request.scale, request.masking}, run.is_output(y)}));
  }
  if (kernel == Kernel::kTorch && !facts.has_mask_and_causal) {
    if (const std::optional<TorchsArgs> args = for_torchs_cpu_kernel(request))
      return std::get<0>(run.apply<TorchsRule>(*args));
  }
  run.leave_tape({operands.query, operands.key, operands.value, or_undefined(operands.attn_mask)});
  return attention::answer(request);
}

/// Whether one of our kernels reads query, key and value where they lie, and writes one gradient for them.
bool reads_packed(const Request& request, const at::Tensor& qkv, const HeadLayout& layout, const Rotation& rotation) {
  if (!rotation.is_fixed() || rotation.has_norms()) return false;
  const int64_t width = qkv.size(-1) / layout.heads_in(attention::kParts);
  const Kernel kernel =
      choose_kernel(attention::DeviceFacts::of(qkv.device()), request.facts({qkv.scalar_type(), width, width}));
  return kernel == Kernel::kCpu || kernel == Kernel::kFlash;
}

at::Tensor attend_packed(Request request, const Draw& draw, const at::Tensor& qkv, const HeadLayout& layout,
                         const Rotation& rotation, Out y, Run& run) {
  const bool in_place = attention::may_rotate_in_place(qkv);
  Operands& operands = request.operands;
  {
    const internals::BelowAutograd guard;
    attention::take_parts(operands, qkv, layout);
  }
  if (rotation.cos) rotation.of(operands.query, operands.key).check();
  const at::SymDimVector shape = attention::checked_weights_shape(operands, request.enable_gqa);
  raise_ranks(operands, shape.size(), run);
  Mask mask = run.mask(attention::kOp, draw, qkv, shape);
  return run.record<PackedRule>({{qkv,
                                  layout,
                                  rotation,
                                  in_place,
                                  {operands, std::move(mask), request.is_causal, request.scale, request.masking}},
                                 run.is_output(y)})[0];
}

attention::Heads heads_of(const at::Tensor& qkv, const OptionalTensor& mask, const HeadLayout& layout,
                          const Rotation& rotation, Run& run) {
  const bool suits_the_tape = run.is_direct() && rotation.is_fixed() && is_kernel_readable(qkv) && qkv.numel() > 0;
  if (!suits_the_tape) {
    run.leave_tape({or_undefined(mask)});
    return HeadsRule::by_ops({qkv, layout, rotation, /*in_place=*/false});
  }
  const bool in_place = attention::may_rotate_in_place(qkv);
  if (qkv.dim() == 3) return run.apply<HeadsRule>({qkv, layout, rotation, in_place});
  const at::SymDimVector batched{layout.batch_first ? 1 : qkv.sym_size(0), layout.batch_first ? qkv.sym_size(0) : 1,
                                 qkv.sym_size(1)};
  return run.apply<HeadsRule>({run.reshape(qkv, batched), layout, rotation, in_place});
}

}  // namespace

void run_step(const Attention& step, Run& run) {
  const Draw draw = run.draw_of(step.options.dropout);
  Request request = request_of(step.options, draw, run);
  Operands& operands = request.operands;
  operands.query = autocast(run[step.query], run);
  operands.key = autocast(run[step.key], run);
  operands.value = autocast(run[step.value], run);
  request.enable_gqa = run[step.enable_gqa] != 0;
  const at::Tensor &query = operands.query, &key = operands.key;
  const bool is_square = query.dim() == 4 && key.dim() == 4 && key.sym_size(2) == query.sym_size(2);
  request.prefers_flash = !is_square || !repays_planning(step.options, query.sym_size(2));
  run.set(step.y, attend(request, draw, step.y, run));
}

void run_step(const FusedQkvAttention& step, Run& run) {
  const at::Tensor& qkv = run[step.qkv];
  const HeadLayout layout{step.heads, step.batch_first, step.key_heads};
  attention::check_rows("packed", qkv, layout, attention::kParts);
  const RopeOptions& rope = step.rope;
  const Rotation rotation{
      run.optional(rope.cos),
      run.optional(rope.sin),
      rope.interleaved,
      {run.optional(rope.query_weight), run.optional(rope.key_weight), rope.eps, rope.weight_offset}};
  LEANOPS_CHECK_VALUE(
      rotation.has_norms() == rotation.norms.key_weight.has_value() && (rotation.cos || !rotation.has_norms()),
      attention::kOp, "query_weight and key_weight need each other, and cos");
  const Draw draw = run.draw_of(step.options.dropout);
  Request request = request_of(step.options, draw, run);
  request.enable_gqa = layout.key_heads != layout.heads;
  // Without GQA or RoPE, one packed gradient saves about as much as cuDNN's kernel would.
  request.prefers_flash =
      (!rotation.cos && !request.enable_gqa) || !repays_planning(step.options, layout.length_of(qkv));
  if (run.is_direct() && reads_packed(request, qkv, layout, rotation)) {
    return run.set(step.y, attend_packed(request, draw, qkv, layout, rotation, step.y, run));
  }
  Operands& operands = request.operands;
  std::tie(operands.query, operands.key, operands.value) = heads_of(qkv, operands.attn_mask, layout, rotation, run);
  const at::Tensor heads = attend(request, draw, step.y, run);
  at::SymDimVector rows(qkv.sym_sizes());
  rows.back() = heads.sym_size(1) * heads.sym_size(3);
  run.set(step.y,
          run.reshape(run.permute(heads, {layout.batch_first ? 0 : 2, layout.batch_first ? 2 : 0, 1, 3}), rows));
}

}  // namespace leanops::ops::plan
