#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/where.h>
#include <leanops/cudnn_dropout.h>
#include <leanops/dropout.h>
#include <leanops/dropout_mask.h>
#include <leanops/new_key.h>

#include "ops/common/checks.h"
#include "ops/common/devices.h"
#include "ops/common/keys.h"
#include "ops/common/private_op.h"
#include "ops/common/torch_internals.h"
#include "ops/cudnn_dropout/args.h"
#include "ops/cudnn_dropout/state.h"
#include "ops/cudnn_dropout/state_class.h"
#include "ops/vendor/cudnn_generators.h"

namespace leanops::ops::cudnn_dropout {
namespace {

constexpr const char* kOp = Forward::kOp;

void check_state_may_advance() {
  LEANOPS_CHECK_VALUE(!internals::is_inside_backward(), kOp,
                      "state cannot be used while checkpoint recomputes, as a second mask would give wrong gradients; "
                      "leave state out, or use leanops.dropout");
  LEANOPS_CHECK_VALUE(!internals::is_tracing(), kOp,
                      "state cannot be exported or traced into an FX graph; leave it out, or use leanops.dropout");
}

at::Tensor draw_seed([[maybe_unused]] const at::Tensor& x) {
  // The kernel checks too, but by then a refusal would have advanced the generator.
  if constexpr (kWithCuda) {
    if (!internals::is_wrapper(x) && !internals::is_tracing()) vendor::check_may_seed(x.device());
  }
  return leanops::new_key(at::kCPU).select(0, 0);
}

at::Tensor public_op(const at::Tensor& x, double p, bool training, const std::optional<State>& state) {
  const Forward forward{x, p};
  forward.check();
  if (!training || p == 0 || TORCH_GUARD_OR_FALSE(x.sym_numel().sym_eq(0))) return x;
  if (internals::is_transforming()) refuse_transform();
  if (internals::has_tangent(x)) refuse_tangent();
  if (state) check_state_may_advance();

  if (kWithCuda && x.is_cuda()) {
    return std::get<0>(state ? call(StatefulArgs{forward, *state}) : call(SeededArgs{forward, draw_seed(x)}));
  }
  const at::Tensor key = state ? vendor::DropoutState::of(**state).next_key() : leanops::new_key(at::kCPU);
  return call(ReplayArgs{x, p, key.to(x.device()), std::nullopt});
}

/// Reached when a transform is applied to the backward pass alone.
at::Tensor replay_transformed(const ReplayArgs& /*args*/) {
  refuse_transform();
}

/// Whether a tensor of this size with these strides is one unbroken run. A symbolic one is checked when its graph runs.
bool is_dense(c10::SymIntArrayRef size, c10::SymIntArrayRef stride) {
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (size_t d = 0; d < size.size(); ++d) {
    const auto length = size[d].maybe_as_int(), step = stride[d].maybe_as_int();
    if (!length || !step || length == 0) return true;
    if (length > 1) axes.emplace_back(*step, *length);
  }
  std::sort(axes.begin(), axes.end());
  int64_t run = 1;
  return std::all_of(axes.begin(), axes.end(),
                     [&](const auto& axis) { return axis.first == std::exchange(run, run * axis.second); });
}

}  // namespace

void refuse_transform() {
  C10_THROW_ERROR(ValueError,
                  c10::str("leanops.", kOp, ": torch.func transforms are not supported; use leanops.dropout"));
}

void refuse_tangent() {
  C10_THROW_ERROR(ValueError, c10::str("leanops.", kOp, ": forward-mode AD is not supported; use leanops.dropout"));
}

void Forward::check() const {
  check_probability(kOp, p);
  LEANOPS_CHECK_TYPE(!x.is_nested(), kOp, "x must not be a nested tensor; use leanops.dropout");
  check_floating(kOp, "x", x);
}

Forward::Result Forward::allocate() const {
  return {at::empty_like(x), at::empty_symint({vendor::reserve_bytes(x.sym_numel())}, x.options().dtype(at::kByte))};
}

void SeededArgs::check() const {
  Forward::check();
  LEANOPS_CHECK_VALUE(seed.dim() == 0 && seed.scalar_type() == at::kLong && (seed.is_cpu() || x.is_meta()), kOp,
                      "seed must be one int64 on the cpu, but got ", seed.sym_sizes(), " of ",
                      dtype_name(seed.scalar_type()), " on ", seed.device());
}

// cuDNN itself refuses a reserve space that is too short.
void ReplayArgs::check() const {
  check_probability(kOp, p);
  ReferenceOperand(kOp, "x", x).check_same_device("mask", mask);
  const bool is_reserve = x.is_meta() ? mask.scalar_type() == at::kByte : kWithCuda && x.is_cuda();
  if (!is_reserve) check_key(kOp, mask);
  LEANOPS_CHECK_TYPE(!is_reserve || (mask.scalar_type() == at::kByte && mask.dim() == 1), kOp,
                     "mask must be 1-D uint8, but got ", mask.sym_sizes(), " of ", dtype_name(mask.scalar_type()));
  LEANOPS_CHECK_VALUE(!stride || (stride->size() == x.sym_sizes().size() && is_dense(x.sym_sizes(), *stride)), kOp,
                      "stride must lay ", x.sym_sizes(), " out densely, but got ", c10::SymIntArrayRef(*stride));
}

at::Tensor ReplayArgs::allocate() const {
  return stride ? at::empty_strided_symint(x.sym_sizes(), *stride, x.options()) : at::empty_like(x);
}

// Select rather than multiply: as in cuDNN, a dropped inf is 0.
at::Tensor ReplayArgs::definition() const {
  at::Tensor y = allocate();
  return at::where_out(y, leanops::dropout_mask(x.sizes(), p, mask),
                       leanops::dropout(x, p, true, DropoutOptions().key(mask)), x.new_zeros({}));
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  state_class();
  define_random(library,
                "leanops::cudnn_dropout(Tensor x, float p=0.5, bool training=True, *, "
                "__torch__.torch.classes.leanops.CudnnDropoutState? state=None) -> Tensor",
                TORCH_FN(public_op));
  library.def(unmergeable(StatefulArgs::kSchema));
  library.def(SeededArgs::kSchema, {at::Tag::pt2_compliant_tag, at::Tag::cudagraph_unsafe});
  register_at<SeededArgs, by_shapes<SeededArgs>>(library, c10::DispatchKey::Meta);
  define_private<ReplayArgs>(library);
  register_at<ReplayArgs, replay_transformed>(library, c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

}  // namespace leanops::ops::cudnn_dropout

at::Tensor leanops::cudnn_dropout(const at::Tensor& x, double p, bool training, const CudnnDropoutOptions& options) {
  static const auto op = find_op<decltype(ops::cudnn_dropout::public_op)>("leanops::cudnn_dropout");
  return op.call(x, p, training, options.state() ? std::optional(options.state()) : std::nullopt);
}
