// A frozen layer with 4-bit weights. Each pass dequantises them for its GEMM, and keeps only the 4 bits.

#include "ops/common/checks.h"
#include "ops/dequantize/args.h"
#include "ops/linear/args.h"
#include "ops/plan/run.h"

namespace leanops::ops::plan {
namespace {

struct Linear4BitArgs {
  using Result = at::Tensor;

  at::Tensor x, bias;
  dequantize::Args weight;

  auto fields() { return std::tuple_cat(std::tie(x), weight.fields()); }
  at::Tensor run() const { return dense().run()[0]; }
  at::Tensor definition() const { return dense().definition(); }

  linear::Args dense() const {
    linear::Args args{{x, {call(weight)}}, {bias}, std::nullopt, Activation::kNone, {}};
    args.check();
    return args;
  }
};

struct Linear4BitRule : StepRule<Linear4BitArgs> {
  using Saved = dequantize::Args;

  static Saved saved(const Args& args, const at::Tensor& /*y*/) { return args.weight; }

  static variable_list gradients(const Saved& saved, const variable_list& grads, const Wanted& wanted,
                                 at::Tensor* pending) {
    const gemm::SavedGemm dense{std::nullopt, {call(saved)}, {}, saved.size[1].expect_int(), saved.dtype_id, false};
    return {dense.gradients(grads[0], {}, {wanted[0], GradDtype()}, pending)[0]};
  }
};

}  // namespace

// As in bitsandbytes. Otherwise hooks that offload or compress activations would do so to all of a model's weights.
template <>
constexpr bool kHeldAsTheyAre<Linear4BitRule> = true;

void run_step(const Linear4Bit& step, Run& run) {
  const at::Tensor &x = run[step.x], &bias = run[step.bias];
  check_floating(dequantize::Args::kOp, "x", x);
  LEANOPS_CHECK_VALUE(!bias.defined() || !bias.requires_grad(), dequantize::Args::kOp, "bias must be frozen");
  const dequantize::Args weight{run[step.packed],
                                run[step.levels],
                                run[step.scales],
                                run.optional(step.scale_levels),
                                run.optional(step.group_scales),
                                run.optional(step.scale_offset),
                                {step.out, step.in},
                                step.block_size,
                                static_cast<int64_t>(internals::autocast_dtype(x))};
  run.set(step.y, run.apply<Linear4BitRule>({x, bias, weight}));
}

}  // namespace leanops::ops::plan
