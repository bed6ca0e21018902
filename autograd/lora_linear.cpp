#include "autograd/function.h"
#include "ops/lora_linear/args.h"

namespace leanops::autograd {

struct LoraLinear : DirectFunction<LoraLinear, ops::lora_linear::Args, 4> {
  using Saved = ops::lora_linear::Saved;

  static Saved saved(const Args& args, const Result& result) { return Saved::of(args, result); }

  static variable_list gradients(const Saved& saved, const variable_list& grads, const Wanted& wanted) {
    const auto [x, weight, bias, base, down, up] = saved.gradients(
        grads[0], grads[1], {grads[2], grads[3]}, {wanted[0], wanted[1], wanted[2], wanted[3], wanted[4], wanted[5]});
    return {x, weight, bias, base, down, up};
  }
};

}  // namespace leanops::autograd

namespace leanops::ops::lora_linear {

Args::Result as_one_node(const Args& args) {
  return autograd::LoraLinear::record_if_needed(args);
}

}  // namespace leanops::ops::lora_linear
