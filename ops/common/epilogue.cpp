#include "ops/common/epilogue.h"

#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/threshold_backward.h>

#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/dropout_mask/args.h"

namespace leanops {
namespace {

/// Each activation as torch's own op, which exporters know. One that is missing here does not compile.
template <class Formula>
struct InTorch;

template <>
struct InTorch<math::Identity> {
  static at::Tensor value(const at::Tensor& z) { return z; }
  static at::Tensor gradient(const at::Tensor& /*z*/, const at::Tensor& grad) { return grad; }
};

template <>
struct InTorch<math::Relu> {
  static at::Tensor value(const at::Tensor& z) { return z.relu(); }
  static at::Tensor gradient(const at::Tensor& z, const at::Tensor& grad) { return at::threshold_backward(grad, z, 0); }
};

template <>
struct InTorch<math::Gelu> {
  static at::Tensor value(const at::Tensor& z) { return at::gelu(z); }
  static at::Tensor gradient(const at::Tensor& z, const at::Tensor& grad) { return at::gelu_backward(grad, z); }
};

template <>
struct InTorch<math::GeluTanh> {
  static at::Tensor value(const at::Tensor& z) { return at::gelu(z, "tanh"); }
  static at::Tensor gradient(const at::Tensor& z, const at::Tensor& grad) { return at::gelu_backward(grad, z, "tanh"); }
};

template <>
struct InTorch<math::Silu> {
  static at::Tensor value(const at::Tensor& z) { return at::silu(z); }
  // at::silu_backward has no derivative of its own.
  static at::Tensor gradient(const at::Tensor& z, const at::Tensor& grad) {
    return grad.mul(z.sigmoid()).mul(z.mul(z.neg().sigmoid()).add(1));
  }
};

}  // namespace

Activation checked_activation(const char* op, std::string_view name) {
  return static_cast<Activation>(checked_choice(op, "activation", name, math::Activations::kNames));
}

Activation checked_activation(const char* op, int64_t id) {
  constexpr auto kCount = static_cast<int64_t>(std::size(math::Activations::kNames));
  LEANOPS_CHECK_VALUE(id >= 0 && id < kCount, op, "activation must be a number below ", kCount, ", but got ", id);
  return static_cast<Activation>(id);
}

at::Tensor definition::dropped(const at::Tensor& x, const Mask& mask) {
  if (!mask.drops()) return x;
  const at::Tensor kept =
      call(ops::dropout_mask::Args{mask.key->to(x.device()), x.sym_sizes().vec(), mask.p, mask.index_map, mask.rows});
  return x.to(compute_dtype(x)).mul(kept).mul(math::scale_of(mask.p)).to(x.scalar_type());
}

at::Tensor definition::activated(Activation activation, const at::Tensor& z) {
  return math::Activations::visit(activation, [&](auto formula) { return InTorch<decltype(formula)>::value(z); });
}

at::Tensor definition::activation_gradient(Activation activation, const at::Tensor& z, const at::Tensor& grad) {
  return math::Activations::visit(activation,
                                  [&](auto formula) { return InTorch<decltype(formula)>::gradient(z, grad); });
}

}  // namespace leanops
