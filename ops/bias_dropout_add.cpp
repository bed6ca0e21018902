#include "ops/bias_dropout_add.h"

#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/threshold_backward.h>
#include <leanops/bias_dropout_add.h>

#include "ops/backend.h"
#include "ops/bias_add.h"
#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/dropout.h"

namespace leanops {
namespace {

at::Tensor public_epilogue(const at::Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual, double p,
                           bool training, std::string_view activation, const OptionalTensor& key,
                           const std::optional<at::Generator>& generator, at::OptionalSymIntArrayRef global_size,
                           at::OptionalSymIntArrayRef global_offset) {
  constexpr const char* op = "bias_dropout_add";
  check_addends(op, x, bias, residual);
  const auto activation_id = static_cast<int64_t>(checked_activation(op, activation));
  const Mask mask = mask_for(op, x, p, training, key, generator, {{}, global_size, global_offset});
  return keyed::bias_dropout_add(x, bias, residual, mask.key, mask.p, mask.index_map, activation_id);
}

at::Tensor epilogue_kernel(const at::Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual,
                           const OptionalTensor& key, double p, c10::SymIntArrayRef index_map, int64_t activation) {
  at::Tensor y = at::empty_like(x, residual.value_or(x).scalar_type());
  if (const Backend* backend = backend_for(y)) {
    backend->epilogue(y, {x, or_undefined(bias), or_undefined(residual), Mask{key, p, index_map.vec()},
                          static_cast<Activation>(activation)});
  }
  return y;
}

std::vector<at::Tensor> epilogue_backward_kernel(const at::Tensor& grad, const OptionalTensor& x,
                                                 const OptionalTensor& bias, const OptionalTensor& key, double p,
                                                 c10::SymIntArrayRef index_map, int64_t activation, WantedAs x_dtype,
                                                 WantedAs bias_dtype) {
  const at::Tensor grad_x = gradient_like(x.value_or(grad), x_dtype), grad_bias = sums_along(grad, -1, bias_dtype);
  if (const Backend* backend = backend_for(grad)) {
    const Epilogue epilogue{or_undefined(x), or_undefined(bias), at::Tensor(), Mask{key, p, index_map.vec()},
                            static_cast<Activation>(activation)};
    if (x_dtype && bias_dtype && grad_x.size(-1) > 1 && grad_x.stride(-1) != 1) {
      // One pass can sum only the columns of memory, so a second one sums the values before they are rounded.
      const at::ScalarType dtype = compute_dtype(grad, grad_x, grad_bias);
      const at::Tensor unrounded = dtype == x_dtype ? grad_x : at::empty_like(grad_x, dtype);
      backend->epilogue_backward(unrounded, {}, grad, epilogue);
      backend->bias_gradient(grad_bias, unrounded, grad.dim() - 1);
      grad_x.copy_(unrounded);
    } else {
      backend->epilogue_backward(grad_x, grad_bias, grad, epilogue);
    }
  }
  return only_defined({grad_x, grad_bias});
}

at::Tensor activate(Activation activation, const at::Tensor& z) {
  switch (activation) {
    case Activation::kRelu:
      return z.relu();
    case Activation::kGelu:
      return at::gelu(z);
    case Activation::kGeluTanh:
      return at::gelu(z, "tanh");
    case Activation::kSilu:
      return at::silu(z);
    default:
      return z;
  }
}

at::Tensor activation_gradient(Activation activation, const at::Tensor& z, const at::Tensor& grad) {
  switch (activation) {
    case Activation::kRelu:
      return at::threshold_backward(grad, z, 0);
    case Activation::kGelu:
      return at::gelu_backward(grad, z);
    case Activation::kGeluTanh:
      return at::gelu_backward(grad, z, "tanh");
    case Activation::kSilu:  // at::silu_backward has no derivative of its own
      return grad.mul(z.sigmoid()).mul(z.mul(z.neg().sigmoid()).add(1));
    default:
      return grad;
  }
}

at::Tensor biased(const at::Tensor& x, const OptionalTensor& bias, at::ScalarType dtype) {
  return bias ? x.to(dtype).add(*bias) : x.to(dtype);
}

}  // namespace

Activation checked_activation(const char* op, std::string_view name) {
  return static_cast<Activation>(checked_choice(op, "activation", name, {"none", "relu", "gelu", "gelu_tanh", "silu"}));
}

void check_addends(const char* op, const at::Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual) {
  check_floating(op, "x", x);
  if (bias) check_runs_along(op, "bias", *bias, x, -1);
  if (residual) check_shaped_like(op, "residual", *residual, x);
}

at::Tensor plain::bias_dropout_add(const at::Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual,
                                   const OptionalTensor& key, double p, c10::SymIntArrayRef index_map,
                                   int64_t activation) {
  const at::ScalarType dtype = compute_dtype(x, or_undefined(bias), or_undefined(residual));
  at::Tensor y = activate(static_cast<Activation>(activation), biased(x, bias, dtype));
  if (key) y = plain::dropout(y, *key, p, index_map);
  if (residual) y = y.add(*residual);
  return y.to(residual.value_or(x).scalar_type(), /*non_blocking=*/false, /*copy=*/y.is_same(x));
}

std::vector<at::Tensor> plain::bias_dropout_add_backward(const at::Tensor& grad, const OptionalTensor& x,
                                                         const OptionalTensor& bias, const OptionalTensor& key,
                                                         double p, c10::SymIntArrayRef index_map, int64_t activation,
                                                         WantedAs x_dtype, WantedAs bias_dtype) {
  const at::ScalarType dtype = compute_dtype(grad, or_undefined(x), or_undefined(bias));
  at::Tensor grad_x = grad.to(dtype);
  if (key) grad_x = plain::dropout(grad_x, *key, p, index_map);
  if (x) grad_x = activation_gradient(static_cast<Activation>(activation), biased(*x, bias, dtype), grad_x);
  return only_defined({converted(grad_x, x_dtype), plain_column_sums(grad_x, bias_dtype)});
}

at::Tensor plain_column_sums(const at::Tensor& grad, WantedAs dtype) {
  return dtype ? plain::bias_add_backward(grad, -1, *dtype) : at::Tensor();
}

at::Tensor keyed::bias_dropout_add(const at::Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual,
                                   const OptionalTensor& key, double p, c10::SymIntArrayRef index_map,
                                   int64_t activation) {
  static const auto op = find_op<BiasDropoutAdd>("leanops::_bias_dropout_add");
  return op.call(x, bias, residual, key, p, index_map, activation);
}

std::vector<at::Tensor> keyed::bias_dropout_add_backward(const at::Tensor& grad, const OptionalTensor& x,
                                                         const OptionalTensor& bias, const OptionalTensor& key,
                                                         double p, c10::SymIntArrayRef index_map, int64_t activation,
                                                         WantedAs x_dtype, WantedAs bias_dtype) {
  static const auto op = find_op<BiasDropoutAddBackward>("leanops::_bias_dropout_add_backward");
  return op.call(grad, x, bias, key, p, index_map, activation, x_dtype, bias_dtype);
}

at::Tensor bias_dropout_add(const at::Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual, double p,
                            bool training, const BiasDropoutAddOptions& options) {
  static const auto op = find_op<decltype(public_epilogue)>("leanops::bias_dropout_add");
  return op.call(x, if_defined(bias), if_defined(residual), p, training, options.activation(), options.key(),
                 options.generator(), if_given(options.global_size()), if_given(options.global_offset()));
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_random(library,
                "bias_dropout_add(Tensor x, Tensor? bias=None, Tensor? residual=None, float p=0.0, "
                "bool training=True, *, str activation=\"none\", Tensor? key=None, "
                "Generator? generator=None, SymInt[]? global_size=None, SymInt[]? global_offset=None) "
                "-> Tensor",
                TORCH_FN(public_epilogue));
  define_kernel(library,
                "_bias_dropout_add(Tensor x, Tensor? bias, Tensor? residual, Tensor? key, float p, "
                "SymInt[] index_map, int activation) -> Tensor",
                TORCH_FN(epilogue_kernel), TORCH_FN(plain::bias_dropout_add));
  define_kernel(library,
                "_bias_dropout_add_backward(Tensor grad, Tensor? x, Tensor? bias, Tensor? key, float p, "
                "SymInt[] index_map, int activation, ScalarType? x_dtype, ScalarType? bias_dtype) -> Tensor[]",
                TORCH_FN(epilogue_backward_kernel), TORCH_FN(plain::bias_dropout_add_backward));
}

}  // namespace leanops
