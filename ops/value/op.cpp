#include <leanops/value.h>

#include "ops/common/checks.h"
#include "ops/common/outputs.h"
#include "ops/common/private_op.h"
#include "ops/common/torch_internals.h"
#include "ops/value/args.h"

namespace leanops::ops::value {
namespace {

at::Tensor over_batch(const at::Tensor& data, c10::SymIntArrayRef batch_shape) {
  c10::SymDimVector size(batch_shape.begin(), batch_shape.end());
  size.append(data.sym_sizes().begin(), data.sym_sizes().end());
  return data.expand_symint(size);
}

at::Tensor public_op(const at::Tensor& data, c10::SymIntArrayRef batch_shape, std::optional<at::ScalarType> dtype) {
  const Args args{data, batch_shape.vec(), static_cast<int64_t>(dtype.value_or(data.scalar_type()))};
  args.check();
  return batch_shape.empty() && internals::is_fx_tracing() ? args.definition() : call(args);
}

}  // namespace

void Args::check() const {
  LEANOPS_CHECK_TYPE(!data.is_nested(), kOp, "data must not be a nested tensor");
  check_floating(kOp, "data", data);
  checked_dtype(kOp, "dtype", dtype_id);
  for (const c10::SymInt& size : batch_shape) {
    LEANOPS_CHECK_VALUE(size.sym_ge(0).expect_true(__FILE__, __LINE__), kOp,
                        "batch_shape must have no negative size, but got ", c10::SymIntArrayRef(batch_shape));
  }
  const size_t dims = batch_shape.size() + data.dim();
  LEANOPS_CHECK_VALUE(dims <= kMaxDims, kOp, "batch_shape and data may have ", kMaxDims,
                      " dimensions between them, but have ", dims);
}

at::Tensor Args::allocate() const {
  return at::empty_like(over_batch(data, batch_shape), dtype());
}

// Repeating in the wide dtype has autograd sum the batch's gradients in it.
at::Tensor Args::definition() const {
  const at::Tensor wide = data.to(compute_dtype(data, std::optional(dtype())));
  return over_batch(wide, batch_shape).to(dtype(), /*non_blocking=*/false, /*copy=*/true);
}

at::Tensor Args::repeated() const {
  return over_batch(data.scalar_type() == dtype() ? data : data.to(dtype()), batch_shape);
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  // Unmergeable, or a frozen model would hand every caller the same output.
  define_composite(
      library, unmergeable("leanops::value(Tensor data, SymInt[] batch_shape=[], *, ScalarType? dtype=None) -> Tensor"),
      TORCH_FN(public_op));
  define_private<Args>(library);
}

}  // namespace leanops::ops::value

at::Tensor leanops::value(const at::Tensor& data, at::IntArrayRef batch_shape, const ValueOptions& options) {
  static const auto op = find_op<decltype(ops::value::public_op)>("leanops::value");
  const c10::SymDimVector sizes(batch_shape.begin(), batch_shape.end());
  return op.call(data, sizes, options.dtype());
}
