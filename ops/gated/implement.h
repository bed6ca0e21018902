#pragma once

#include "ops/common/private_op.h"
#include "ops/gated/args.h"
#include "ops/gated/job.h"

namespace leanops::ops::gated {

/// Implements all three private ops with one device's kernel.
template <void (*kRun)(const Job&, const Targets&)>
struct Kernels {
  static void forward(const Args& args, const at::Tensor& y) {
    kRun({{}, args.gate, args.up, args.mask, static_cast<Activation>(args.activation)}, {y, {}});
  }

  static void backward(const BackwardArgs& args, const Gradients& out) {
    const Job job{args.grad, args.gate, args.up, args.mask, static_cast<Activation>(args.activation)};
    if (!out.gate.defined() || !out.up.defined() || out.gate.strides() == out.up.strides()) {
      return kRun(job, {out.gate, out.up});
    }
    const at::Tensor in_gates_order = at::empty_like(out.gate, out.up.scalar_type());
    kRun(job, {out.gate, in_gates_order});
    out.up.copy_(in_gates_order);
  }

  static void halves_backward(const HalvesBackwardArgs& args, const at::Tensor& grad_x) {
    const Halves in(args.x, args.gate_first), out(grad_x, args.gate_first);
    kRun({args.grad, in.gate, in.up, args.mask, static_cast<Activation>(args.activation)},
         {out.gate, out.up, /*are_halves=*/true});
  }

  static void add_to(torch::Library& library) {
    implement<Args, forward>(library);
    implement<BackwardArgs, backward>(library);
    implement<HalvesBackwardArgs, halves_backward>(library);
  }
};

}  // namespace leanops::ops::gated
