#include "ops/cudnn_dropout.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/where.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <leanops/dropout.h>
#include <leanops/dropout_mask.h>
#include <leanops/new_key.h>

#include "ops/backend.h"
#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/vendor/dropout_state.h"
#include "torchscript/classes.h"

namespace leanops {
namespace {

constexpr const char* kCudnnDropoutOp = "cudnn_dropout";

using State = c10::intrusive_ptr<CudnnDropoutState>;

[[noreturn]] void refuse_transform() {
  C10_THROW_ERROR(ValueError, c10::str("leanops.", kCudnnDropoutOp,
                                       ": torch.func transforms are not supported; use leanops.dropout"));
}

void check_untransformed(const at::Tensor& x) {
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode)) refuse_transform();
  LEANOPS_CHECK_VALUE(!x._fw_grad(/*level=*/0).defined(), kCudnnDropoutOp,
                      "forward-mode AD is not supported; use leanops.dropout");
}

void check_state_may_advance() {
  LEANOPS_CHECK_VALUE(!is_inside_backward(), kCudnnDropoutOp,
                      "state cannot be used while checkpoint recomputes, as a second mask would give wrong gradients; "
                      "leave state out, or use leanops.dropout");
  using c10::impl::TorchDispatchModeKey;
  using Modes = c10::impl::TorchDispatchModeTLS;
  LEANOPS_CHECK_VALUE(!Modes::get_mode(TorchDispatchModeKey::FAKE) && !Modes::get_mode(TorchDispatchModeKey::PROXY),
                      kCudnnDropoutOp,
                      "state cannot be exported or traced into an FX graph; leave it out, or use leanops.dropout");
}

at::Tensor draw_seed(const at::Tensor& x) {
  // The kernel checks too, but by then a refusal would have advanced the generator.
  if (!at::isTensorSubclassLike(x)) check_cudnn_may_seed(x.device());
  return new_key(at::kCPU).select(0, 0);
}

at::Tensor public_cudnn_dropout(const at::Tensor& x, double p, bool training, const std::optional<State>& state) {
  check_probability(kCudnnDropoutOp, p);
  LEANOPS_CHECK_TYPE(!x.is_nested(), kCudnnDropoutOp, "x must not be a nested tensor; use leanops.dropout");
  check_floating(kCudnnDropoutOp, "x", x);
  if (!training || p == 0 || TORCH_GUARD_OR_FALSE(x.sym_numel().sym_eq(0))) return x;
  check_untransformed(x);
  if (state) check_state_may_advance();

  if (x.is_cuda()) {
    return std::get<0>(state ? cudnn_dropout_forward(x, p, *state) : cudnn_dropout_forward(x, p, draw_seed(x)));
  }
  const at::Tensor key = state ? vendor::DropoutState::of(**state).next_key() : new_key(at::kCPU);
  return cudnn_dropout_replay(x, p, key.to(x.device()), std::nullopt);
}

// Select rather than multiply: as in cuDNN, a dropped inf is 0.
at::Tensor replay_key(const at::Tensor& x, double p, const at::Tensor& key, at::OptionalSymIntArrayRef stride) {
  at::Tensor y = allocate_cudnn_dropout_replay(x, stride);
  return at::where_out(y, dropout_mask(x.sizes(), p, key), dropout(x, p, true, DropoutOptions().key(key)),
                       x.new_zeros({}));
}

/// Reached when a transform is applied to the backward pass alone.
at::Tensor replay_transformed(const at::Tensor& /*x*/, double /*p*/, const at::Tensor& /*mask*/,
                              at::OptionalSymIntArrayRef /*stride*/) {
  refuse_transform();
}

DroppedAndReserve forward_meta(const at::Tensor& x, double /*p*/, const at::Tensor& /*seed*/) {
  return allocate_cudnn_dropout(x);
}

at::Tensor replay_meta(const at::Tensor& x, double /*p*/, const at::Tensor& /*mask*/,
                       at::OptionalSymIntArrayRef stride) {
  return allocate_cudnn_dropout_replay(x, stride);
}

}  // namespace

void check_cudnn_may_seed(at::Device device) {
  LEANOPS_CHECK_VALUE(!backend_of(device)->is_capturing(device), kCudnnDropoutOp,
                      "cuDNN cannot be seeded during CUDA graph capture, as every replay would repeat one mask; ",
                      "pass a state that has been used on ", device, " before the capture");
}

DroppedAndReserve allocate_cudnn_dropout(const at::Tensor& x) {
  return {at::empty_like(x), at::empty_symint({vendor::reserve_bytes(x.sym_numel())}, x.options().dtype(at::kByte))};
}

at::Tensor allocate_cudnn_dropout_replay(const at::Tensor& x, at::OptionalSymIntArrayRef stride) {
  return stride ? at::empty_strided_symint(x.sym_sizes(), *stride, x.options()) : at::empty_like(x);
}

at::Tensor cudnn_dropout(const at::Tensor& x, double p, bool training, const CudnnDropoutOptions& options) {
  static const auto op = find_op<decltype(public_cudnn_dropout)>("leanops::cudnn_dropout");
  return op.call(x, p, training, options.state() ? std::optional(options.state()) : std::nullopt);
}

DroppedAndReserve cudnn_dropout_forward(const at::Tensor& x, double p, const at::Tensor& seed) {
  static const auto op = find_op<decltype(forward_meta)>("leanops::_cudnn_dropout_with_seed");
  return op.call(x, p, seed);
}

DroppedAndReserve cudnn_dropout_forward(const at::Tensor& x, double p, const State& state) {
  static const auto op =
      find_op<DroppedAndReserve(const at::Tensor&, double, const State&)>("leanops::_cudnn_dropout_with_state");
  return op.call(x, p, state);
}

at::Tensor cudnn_dropout_replay(const at::Tensor& x, double p, const at::Tensor& mask,
                                at::OptionalSymIntArrayRef stride) {
  static const auto op = find_op<decltype(cudnn_dropout_replay)>("leanops::_cudnn_dropout_replay");
  return op.call(x, p, mask, stride);
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  register_classes();
  define_random(library,
                "leanops::cudnn_dropout(Tensor x, float p=0.5, bool training=True, *, "
                "__torch__.torch.classes.leanops.CudnnDropoutState? state=None) -> Tensor",
                TORCH_FN(public_cudnn_dropout));

  library.def(
      unmergeable("_cudnn_dropout_with_state(Tensor x, float p, "
                  "__torch__.torch.classes.leanops.CudnnDropoutState state) -> (Tensor, Tensor)"));

  library.def("_cudnn_dropout_with_seed(Tensor x, float p, Tensor seed) -> (Tensor, Tensor)",
              {at::Tag::pt2_compliant_tag, at::Tag::cudagraph_unsafe});
  library.impl("_cudnn_dropout_with_seed", c10::DispatchKey::Meta, TORCH_FN(forward_meta));

  library.def("_cudnn_dropout_replay(Tensor x, float p, Tensor mask, SymInt[]? stride) -> Tensor",
              {at::Tag::pt2_compliant_tag});
  library.impl("_cudnn_dropout_replay", c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(replay_key));
  library.impl("_cudnn_dropout_replay", c10::DispatchKey::Meta, TORCH_FN(replay_meta));
  library.impl("_cudnn_dropout_replay", c10::DispatchKey::FuncTorchDynamicLayerFrontMode, TORCH_FN(replay_transformed));
}

}  // namespace leanops
