#include <ATen/MemoryOverlap.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <leanops/dropout.h>

#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/common/torch_internals.h"
#include "ops/dropout/args.h"

namespace leanops::ops::dropout {

void Args::check(const char* op) const {
  check_floating(op, "x", x);
  mask.check(op, x);
}

at::Tensor Args::definition() const {
  return mask.drops() ? definition::dropped(x, mask) : x.clone();
}

namespace {

/// Autograd would refuse these too, but only after the key was drawn and x overwritten.
void check_writable(const char* op, const at::Tensor& x) {
  LEANOPS_CHECK_VALUE(at::has_internal_overlap(x) != at::MemOverlap::Yes, op, "elements of x share memory (its ",
                      "strides are ", x.sym_strides(), "), so it cannot be changed in place");
  LEANOPS_CHECK_VALUE(!x.is_inference() || c10::InferenceMode::is_enabled(), op,
                      "x is an inference tensor, so it cannot be changed in place outside inference mode");
  if (!c10::GradMode::is_enabled() || !x.requires_grad()) return;
  LEANOPS_CHECK_VALUE(!internals::is_leaf_or_its_view(x), op,
                      "x is a leaf that requires grad, or a view of one, so it cannot be changed in place");
}

template <bool kInPlace>
at::Tensor public_op(const at::Tensor& x, double p, bool training, const OptionalTensor& key,
                     const std::optional<at::Generator>& generator, at::IntArrayRef shared_dims,
                     at::OptionalSymIntArrayRef global_size, at::OptionalSymIntArrayRef global_offset) {
  constexpr const char* op = kInPlace ? InPlaceArgs::kOp : Args::kOp;
  check_floating(op, "x", x);
  if (kInPlace && training && p > 0 && p <= 1) check_writable(op, x);
  Args args{x, mask_for(op, x, p, training, key, generator, {shared_dims, global_size, global_offset})};
  if (!args.mask.drops()) return x;
  if (!kInPlace) return call(args);
  call(InPlaceArgs{std::move(args)});
  return x;
}

/// torch's own fallbacks for a lazy sign or conjugate read the first result of an op that writes, and this has none.
/// Dropout is linear, so it may as well act on the memory as it stands.
void in_place_on_lazy_view(const InPlaceArgs& args) {
  args.check();
  InPlaceArgs resolved = args;
  if (args.x.is_neg()) resolved.x = internals::negated_view(args.x);
  if (args.mask.key) resolved.mask.key = args.mask.key->resolve_neg();
  call(resolved);
}

template <bool kInPlace>
at::Tensor call_public(const at::Tensor& x, double p, bool training, const DropoutOptions& options) {
  static const auto op = find_op<decltype(public_op<kInPlace>)>(kInPlace ? "leanops::dropout_" : "leanops::dropout");
  return op.call(x, p, training, options.key(), options.generator(), options.shared_dims(),
                 if_given(options.global_size()), if_given(options.global_offset()));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  const std::string arguments =
      "float p=0.5, bool training=True, *, Tensor? key=None, Generator? generator=None, int[] shared_dims=[], "
      "SymInt[]? global_size=None, SymInt[]? global_offset=None";
  define_random(library, "dropout(Tensor x, " + arguments + ") -> Tensor", TORCH_FN(public_op<false>));
  // The write to x already keeps TorchScript from merging two calls.
  define_composite(library, torch::schema(("dropout_(Tensor(a!) x, " + arguments + ") -> Tensor(a!)").c_str()),
                   TORCH_FN(public_op<true>));
  define_private<Args>(library);
  define_private<InPlaceArgs>(library);
  register_at<InPlaceArgs, in_place_on_lazy_view>(library, c10::DispatchKey::Negative);
  register_at<InPlaceArgs, in_place_on_lazy_view>(library, c10::DispatchKey::Conjugate);
}

}  // namespace leanops::ops::dropout

at::Tensor leanops::dropout(const at::Tensor& x, double p, bool training, const DropoutOptions& options) {
  return ops::dropout::call_public<false>(x, p, training, options);
}

at::Tensor leanops::dropout_(const at::Tensor& x, double p, bool training, const DropoutOptions& options) {
  return ops::dropout::call_public<true>(x, p, training, options);
}
