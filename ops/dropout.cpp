#include "ops/dropout.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <leanops/dropout.h>

#include "ops/backend.h"
#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/dropout_mask.h"

namespace leanops {
namespace {

at::Tensor public_dropout(const at::Tensor& x, double p, bool training, const OptionalTensor& key,
                          const std::optional<at::Generator>& generator, at::IntArrayRef shared_dims,
                          at::OptionalSymIntArrayRef global_size, at::OptionalSymIntArrayRef global_offset) {
  constexpr const char* op = "dropout";
  check_floating(op, "x", x);
  const Mask mask = mask_for(op, x, p, training, key, generator, {shared_dims, global_size, global_offset});
  return mask.drops() ? keyed::dropout(x, *mask.key, p, mask.index_map) : x;
}

/// Autograd would refuse these too, but only after the key was drawn and x overwritten.
void check_writable(const char* op, const at::Tensor& x) {
  LEANOPS_CHECK_VALUE(at::has_internal_overlap(x) != at::MemOverlap::Yes, op, "elements of x share memory (its ",
                      "strides are ", x.sym_strides(), "), so it cannot be changed in place");
  LEANOPS_CHECK_VALUE(!x.is_inference() || c10::InferenceMode::is_enabled(), op,
                      "x is an inference tensor, so it cannot be changed in place outside inference mode");
  if (!c10::GradMode::is_enabled() || !x.requires_grad()) return;
  LEANOPS_CHECK_VALUE(!(x.is_view() ? x._base().is_leaf() : x.is_leaf()), op,
                      "x is a leaf that requires grad, or a view of one, so it cannot be changed in place");
}

at::Tensor public_op_in_place(const at::Tensor& x, double p, bool training, const OptionalTensor& key,
                              const std::optional<at::Generator>& generator, at::IntArrayRef shared_dims,
                              at::OptionalSymIntArrayRef global_size, at::OptionalSymIntArrayRef global_offset) {
  constexpr const char* op = "dropout_";
  check_floating(op, "x", x);
  if (training && p > 0 && p <= 1) check_writable(op, x);
  const Mask mask = mask_for(op, x, p, training, key, generator, {shared_dims, global_size, global_offset});
  if (mask.drops()) keyed::dropout_(x, *mask.key, p, mask.index_map);
  return x;
}

at::Tensor dropout_kernel(const at::Tensor& x, const at::Tensor& key, double p, c10::SymIntArrayRef index_map) {
  at::Tensor y = at::empty_like(x);
  if (const Backend* backend = backend_for(y)) backend->epilogue(y, {x, {}, {}, {key, p, index_map.vec()}});
  return y;
}

void kernel_in_place(const at::Tensor& x, const at::Tensor& key, double p, c10::SymIntArrayRef index_map) {
  const Backend* backend = backend_for(x);
  if (!backend) return;
  if (x.is_non_overlapping_and_dense()) {
    backend->epilogue(x, {x, {}, {}, {key, p, index_map.vec()}});
  } else {
    x.copy_(dropout_kernel(x, key, p, index_map));
  }
}

at::Tensor call(const c10::TypedOperatorHandle<decltype(public_dropout)>& op, const at::Tensor& x, double p,
                bool training, const DropoutOptions& options) {
  return op.call(x, p, training, options.key(), options.generator(), options.shared_dims(),
                 if_given(options.global_size()), if_given(options.global_offset()));
}

}  // namespace

at::Tensor plain::dropout(const at::Tensor& x, const at::Tensor& key, double p, c10::SymIntArrayRef index_map) {
  const at::Tensor kept = keyed::dropout_mask(key.to(x.device()), x.sym_sizes(), p, index_map);
  return x.to(compute_dtype(x)).mul(kept).mul(math::scale_of(p)).to(x.scalar_type());
}

void plain::dropout_(const at::Tensor& x, const at::Tensor& key, double p, c10::SymIntArrayRef index_map) {
  x.copy_(plain::dropout(x, key, p, index_map));
}

at::Tensor keyed::dropout(const at::Tensor& x, const at::Tensor& key, double p, c10::SymIntArrayRef index_map) {
  static const auto op = find_op<decltype(dropout_kernel)>("leanops::_dropout");
  return op.call(x, key, p, index_map);
}

void keyed::dropout_(const at::Tensor& x, const at::Tensor& key, double p, c10::SymIntArrayRef index_map) {
  static const auto op = find_op<decltype(kernel_in_place)>("leanops::_dropout_");
  op.call(x, key, p, index_map);
}

at::Tensor dropout(const at::Tensor& x, double p, bool training, const DropoutOptions& options) {
  static const auto op = find_op<decltype(public_dropout)>("leanops::dropout");
  return call(op, x, p, training, options);
}

at::Tensor dropout_(const at::Tensor& x, double p, bool training, const DropoutOptions& options) {
  static const auto op = find_op<decltype(public_dropout)>("leanops::dropout_");
  return call(op, x, p, training, options);
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  const std::string arguments =
      "float p=0.5, bool training=True, *, Tensor? key=None, Generator? generator=None, int[] shared_dims=[], "
      "SymInt[]? global_size=None, SymInt[]? global_offset=None";
  define_random(library, "dropout(Tensor x, " + arguments + ") -> Tensor", TORCH_FN(public_dropout));
  // The write to x already keeps TorchScript from merging two calls.
  define_composite(library, torch::schema(("dropout_(Tensor(a!) x, " + arguments + ") -> Tensor(a!)").c_str()),
                   TORCH_FN(public_op_in_place));
  define_kernel(library, "_dropout(Tensor x, Tensor key, float p, SymInt[] index_map) -> Tensor",
                TORCH_FN(dropout_kernel), TORCH_FN(plain::dropout));
  define_kernel(library, "_dropout_(Tensor(a!) x, Tensor key, float p, SymInt[] index_map) -> ()",
                TORCH_FN(kernel_in_place), TORCH_FN(plain::dropout_));
}

}  // namespace leanops
