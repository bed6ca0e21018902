#include <ATen/ops/cat.h>
#include <leanops/gated.h>

#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/gated/args.h"

namespace leanops::ops::gated {
namespace {

at::Tensor public_op(const at::Tensor& gate, const at::Tensor& up, double p, bool training, std::string_view activation,
                     const OptionalTensor& key, const std::optional<at::Generator>& generator,
                     at::OptionalSymIntArrayRef global_size, at::OptionalSymIntArrayRef global_offset) {
  Args args{gate, up, {}, static_cast<int64_t>(checked_activation(Args::kOp, activation))};
  args.check();
  args.mask = mask_for(Args::kOp, gate, p, training, key, generator, {{}, global_size, global_offset});
  return call(args);
}

}  // namespace

c10::SymDimVector checked_half_size(const at::Tensor& x) {
  check_floating(Args::kOp, "x", x);
  LEANOPS_CHECK_VALUE(x.dim() > 0 && x.sym_size(-1) % 2 == 0, Args::kOp,
                      "x must have a last dimension of even length, but got ", x.sym_sizes());
  c10::SymDimVector size(x.sym_sizes());
  size.back() = size.back() / 2;
  return size;
}

Halves::Halves(const at::Tensor& whole, bool gate_first) {
  const c10::SymInt width = whole.sym_size(-1) / 2;
  gate = whole.slice_symint(-1, 0, width);
  up = whole.slice_symint(-1, width);
  if (!gate_first) std::swap(gate, up);
}

void Args::check() const {
  ReferenceOperand(kOp, "gate", gate).check_shaped_alike("up", up);
  mask.check(kOp, gate);
  checked_activation(kOp, activation);
}

at::Tensor Args::definition() const {
  const at::ScalarType compute = compute_dtype(gate, up);
  const at::Tensor activated = definition::activated(static_cast<Activation>(activation), gate.to(compute));
  return definition::dropped(activated.mul(up.to(compute)), mask).to(dtype());
}

void BackwardArgs::check() const {
  const ReferenceOperand reference(kOp, "gate", gate);
  reference.check_shaped_alike("up", up);
  reference.check_shaped_alike("the gradient", grad);
  mask.check(kOp, gate);
  checked_activation(kOp, activation);
  check_wanted(kOp, {gate_dtype, up_dtype});
}

std::vector<at::Tensor> BackwardArgs::definition() const {
  const at::ScalarType compute = compute_dtype(grad, gate, up);
  const auto formula = static_cast<Activation>(activation);
  const at::Tensor z = gate.to(compute), kept = definition::dropped(grad.to(compute), mask);
  return only_defined({converted(definition::activation_gradient(formula, z, kept.mul(up.to(compute))), gate_dtype),
                       converted(kept.mul(definition::activated(formula, z)), up_dtype)});
}

void HalvesBackwardArgs::check() const {
  const c10::SymDimVector size = checked_half_size(x);
  ReferenceOperand(kOp, "the gradient", grad).check_same_device("x", x);
  LEANOPS_CHECK_VALUE(grad.sym_sizes() == c10::SymIntArrayRef(size), kOp, "the gradient is ", grad.sym_sizes(),
                      ", but half of x is ", c10::SymIntArrayRef(size));
  mask.check(kOp, grad);
  checked_activation(kOp, activation);
}

at::Tensor HalvesBackwardArgs::definition() const {
  const Halves halves(x, gate_first);
  const BackwardArgs apart{grad, halves.gate, halves.up, mask, activation, x.scalar_type(), x.scalar_type()};
  std::vector<at::Tensor> gradients = apart.definition();
  if (!gate_first) std::swap(gradients[0], gradients[1]);
  return at::cat(gradients, -1);
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_random(library,
                "gated(Tensor gate, Tensor up, float p=0.0, bool training=True, *, str activation=\"silu\", "
                "Tensor? key=None, Generator? generator=None, SymInt[]? global_size=None, "
                "SymInt[]? global_offset=None) -> Tensor",
                TORCH_FN(public_op));
  define_private<Args>(library);
  define_private<BackwardArgs>(library);
  define_private<HalvesBackwardArgs>(library);
}

}  // namespace leanops::ops::gated

at::Tensor leanops::gated(const at::Tensor& gate, const at::Tensor& up, double p, bool training,
                          const GatedOptions& options) {
  static const auto op = find_op<decltype(ops::gated::public_op)>("leanops::gated");
  return op.call(gate, up, p, training, options.activation(), options.key(), options.generator(),
                 if_given(options.global_size()), if_given(options.global_offset()));
}
