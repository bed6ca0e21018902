#include "ops/value.h"

#include <ATen/ops/empty_like.h>
#include <leanops/value.h>

#include "ops/backend.h"
#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/tracing.h"

namespace leanops {
namespace {

constexpr const char* kValueOp = "value";

at::Tensor over_batch(const at::Tensor& data, c10::SymIntArrayRef batch_shape) {
  c10::SymDimVector size(batch_shape.begin(), batch_shape.end());
  size.append(data.sym_sizes().begin(), data.sym_sizes().end());
  return data.expand_symint(size);
}

// Converting before repeating leaves the large pass a plain copy.
at::Tensor value_kernel(const at::Tensor& data, c10::SymIntArrayRef batch_shape, int64_t dtype_id) {
  const auto dtype = static_cast<at::ScalarType>(dtype_id);
  const at::Tensor repeated = over_batch(data.scalar_type() == dtype ? data : data.to(dtype), batch_shape);
  if (repeated.is_cpu()) return repeated.clone();
  // On a GPU, torch's copy of a broadcast takes up to twice as long as an epilogue with no stages.
  at::Tensor y = at::empty_like(repeated);
  if (const Backend* backend = backend_for(y)) backend->epilogue(y, {repeated, {}, {}, {}});
  return y;
}

at::Tensor composite(const at::Tensor& data, c10::SymIntArrayRef batch_shape, std::optional<at::ScalarType> dtype) {
  LEANOPS_CHECK_TYPE(!data.is_nested(), kValueOp, "data must not be a nested tensor");
  check_floating(kValueOp, "data", data);
  if (dtype) check_floating(kValueOp, "dtype", *dtype);
  for (const c10::SymInt& size : batch_shape) {
    LEANOPS_CHECK_VALUE(size.sym_ge(0).expect_true(__FILE__, __LINE__), kValueOp,
                        "batch_shape must have no negative size, but got ", batch_shape);
  }
  const size_t dims = batch_shape.size() + data.dim();
  LEANOPS_CHECK_VALUE(dims <= kMaxValueDims, kValueOp, "batch_shape and data may have ", kMaxValueDims,
                      " dimensions between them, but have ", dims);
  const auto repeat = batch_shape.empty() && is_fx_tracing() ? plain_value : repeat_value;
  return repeat(data, batch_shape, static_cast<int64_t>(dtype.value_or(data.scalar_type())));
}

}  // namespace

at::Tensor plain_value(const at::Tensor& data, c10::SymIntArrayRef batch_shape, int64_t dtype_id) {
  const auto dtype = static_cast<at::ScalarType>(dtype_id);
  const at::Tensor wide = data.to(value_sum_dtype(data.scalar_type(), dtype));
  return over_batch(wide, batch_shape).to(dtype, /*non_blocking=*/false, /*copy=*/true);
}

at::Tensor repeat_value(const at::Tensor& data, c10::SymIntArrayRef batch_shape, int64_t dtype_id) {
  static const auto op = find_op<decltype(value_kernel)>("leanops::_value");
  return op.call(data, batch_shape, dtype_id);
}

at::Tensor value(const at::Tensor& data, at::IntArrayRef batch_shape, const ValueOptions& options) {
  static const auto op = find_op<decltype(composite)>("leanops::value");
  const c10::SymDimVector sizes(batch_shape.begin(), batch_shape.end());
  return op.call(data, sizes, options.dtype());
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  // Unmergeable, or a frozen model would hand every caller the same output.
  define_composite(
      library, unmergeable("leanops::value(Tensor data, SymInt[] batch_shape=[], *, ScalarType? dtype=None) -> Tensor"),
      composite);
  define_kernel(library, "_value(Tensor data, SymInt[] batch_shape, int dtype_id) -> Tensor", value_kernel,
                plain_value);
}

}  // namespace leanops
