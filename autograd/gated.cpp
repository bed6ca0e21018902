#include "autograd/function.h"
#include "ops/gated/args.h"

namespace leanops::autograd {

struct Gated : Function<Gated, ops::gated::Args> {
  using Saved = ops::gated::BackwardArgs;

  static Saved saved(const Args& args, const at::Tensor& /*y*/) {
    return {{}, args.gate, args.up, args.mask, args.activation, {}, {}};
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& wanted) {
    saved.grad = grads[0];
    saved.gate_dtype = wanted[0];
    saved.up_dtype = wanted[1];
    return with_undefined_grads(call(saved), {wanted[0], wanted[1]});
  }
};

struct GatedHalvesArgs {
  using Result = at::Tensor;

  at::Tensor x;
  bool gate_first;
  Mask mask;
  int64_t activation;

  auto fields() { return std::tie(x); }
  at::Tensor run() const {
    const ops::gated::Halves halves(x, gate_first);
    return call(ops::gated::Args{halves.gate, halves.up, mask, activation});
  }
};

struct GatedHalves : DirectFunction<GatedHalves, GatedHalvesArgs> {
  using Saved = ops::gated::HalvesBackwardArgs;

  static Saved saved(const Args& args, const at::Tensor& /*y*/) {
    return {{}, args.x, args.gate_first, args.mask, args.activation};
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& /*wanted*/) {
    saved.grad = grads[0];
    return {call(saved)};
  }
};

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<Gated::Args, Gated::record>(library);
  differentiate<Gated::Saved>(library);
  differentiate<GatedHalves::Saved>(library);
}

}  // namespace leanops::autograd

at::Tensor leanops::ops::gated::record_halves(const at::Tensor& x, bool gate_first, const Mask& mask,
                                              int64_t activation) {
  return autograd::GatedHalves::record_if_needed({x, gate_first, mask, activation});
}
