// How adapters run. Those that follow one another on one input are one entry of the tape, and share their launches.

#include "autograd/lora_linear.h"
#include "ops/common/checks.h"
#include "ops/plan/run.h"

namespace leanops::ops::plan {
namespace {

using autograd::LoraLinear;
using lora_linear::kMostTogether;
using lora_linear::Several;

constexpr size_t kResults = LoraLinear::kDifferentiable, kOperands = 6;

/// The first `count` are in use.
template <class Each>
struct ForAdapters {
  std::array<Each, kMostTogether> each{};
  size_t count = 0;

  auto fields() {
    return std::apply([](auto&... all) { return std::tuple_cat(all.fields()...); }, each);
  }
};

struct AdaptersRule {
  using Args = ForAdapters<lora_linear::Args>;
  using Saved = ForAdapters<lora_linear::Saved>;
  static constexpr size_t kDifferentiable = kMostTogether * kResults;
  using Result = std::array<at::Tensor, kDifferentiable>;

  static Result run(const Args& args) {
    const internals::BelowAutograd guard;
    Several<LoraLinear::Result> all = lora_linear::run_together({args.each.data(), args.count});
    Result result;
    for (size_t i = 0; i < args.count; ++i) std::move(all[i].begin(), all[i].end(), &result[i * kResults]);
    return result;
  }

  static Saved saved(const Args& args, const Result& result) {
    Saved saved{{}, args.count};
    for (size_t i = 0; i < args.count; ++i) {
      LoraLinear::Result own;
      std::copy_n(&result[i * kResults], kResults, own.begin());
      saved.each[i] = LoraLinear::saved(args.each[i], own);
    }
    return saved;
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& wanted) {
    Several<lora_linear::BackwardArgs> reached;
    Several<size_t> places;
    for (size_t i = 0; i < saved.count; ++i) {
      const at::TensorList own = at::TensorList(grads).slice(i * kResults, kResults);
      const auto* given = std::find_if(own.begin(), own.end(), [](const at::Tensor& x) { return x.defined(); });
      if (given == own.end()) continue;
      if (OptionalTensor& key = saved.each[i].mask.key) key = key_beside(*given, *key);
      reached.push_back(LoraLinear::backward_args(saved.each[i], own, {&wanted[i * kOperands], kOperands}));
      places.push_back(i * kOperands);
    }
    variable_list results(wanted.size());
    const size_t* place = places.begin();
    for (const lora_linear::Gradients& each : lora_linear::gradients_together(reached)) {
      variable_list own = LoraLinear::listed(each);
      std::move(own.begin(), own.end(), &results[*place++]);
    }
    return results;
  }
};

lora_linear::Args checked_args(const Lora& step, Run& run) {
  lora_linear::Args args{run[step.x],
                         run.optional(step.weight),
                         run.optional(step.bias),
                         run.optional(step.base),
                         run[step.down],
                         run[step.up],
                         step.scale,
                         {}};
  LEANOPS_CHECK_VALUE(args.base ? !args.weight && !args.bias : args.weight.has_value(), lora_linear::kOp,
                      "it needs either a base, or a weight and perhaps a bias");
  args.check();
  args.mask = run.mask(lora_linear::kOp, run.draw_of(step.dropout), args.x, args.x.sym_sizes());
  return args;
}

}  // namespace

size_t run_adapters(c10::ArrayRef<Step> steps, Run& run) {
  const Lora& first = std::get<Lora>(steps[0]);
  if (!run.is_direct()) {
    run.set(first.y, checked_args(first, run).definition());
    return 1;
  }
  // The tape gives all results of an entry a gradient, or none.
  const auto has_gradient = [&](const Lora& step) {
    const std::array operands{step.x, step.weight, step.bias, step.base, step.down, step.up};
    return std::any_of(operands.begin(), operands.end(),
                       [&](In x) { return run[x].defined() && run[x].requires_grad(); });
  };
  const auto can_join = [&](const Lora& step) {
    const std::array operands{step.weight, step.bias, step.base, step.down, step.up};
    const bool is_ready =
        std::all_of(operands.begin(), operands.end(), [&](In x) { return !x.is_given() || run[x].defined(); });
    return step.x.slot == first.x.slot && is_ready && has_gradient(step) == has_gradient(first);
  };
  AdaptersRule::Args all;
  for (; all.count < std::min(kMostTogether, steps.size()); ++all.count) {
    const Lora* step = std::get_if<Lora>(&steps[all.count]);
    if (step != &first && !(step && can_join(*step))) break;
    all.each[all.count] = checked_args(*step, run);
  }
  all.each[0].is_unread = run.is_unread({run[first.x], run[first.down], run[first.up]});
  AdaptersRule::Result results = run.record<AdaptersRule>(all);
  for (size_t i = 0; i < all.count; ++i) run.set(std::get<Lora>(steps[i]).y, std::move(results[i * kResults]));
  return all.count;
}

}  // namespace leanops::ops::plan
