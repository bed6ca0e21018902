#include "ops/packing/take_rows.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/packing/skipped_gradient.h"

namespace leanops::ops::packing {
namespace {

at::SymDimVector with_rows(c10::SymIntArrayRef leading, const at::Tensor& x) {
  at::SymDimVector shape(leading);
  shape.append(x.sym_sizes().begin() + 2, x.sym_sizes().end());
  return shape;
}

}  // namespace

void Args::check() const {
  check_supported(kOp, "x", x);
  for (const auto& [name, table] : {std::pair{"rows", rows}, {"inverse", inverse}}) {
    LEANOPS_CHECK_VALUE(table.scalar_type() == at::kInt && table.dim() == 2 && table.is_contiguous(), kOp, name,
                        " must be a contiguous int32 matrix, but got ", dtype_name(table.scalar_type()), " ",
                        table.sym_sizes());
    LEANOPS_CHECK_VALUE(table.device() == x.device(), kOp, name, " must be on ", x.device(), ", but got ",
                        table.device());
  }
  LEANOPS_CHECK_VALUE(x.dim() >= 2 && x.sym_sizes().slice(0, 2) == inverse.sym_sizes(), kOp, "x must start with ",
                      inverse.sym_sizes(), ", but got ", x.sym_sizes());
}

at::Tensor Args::allocate() const {
  return at::empty_symint(with_rows(rows.sym_sizes(), x), x.options());
}

at::Tensor Args::definition() const {
  const c10::SymInt count = inverse.sym_numel();
  const at::Tensor zeros = x.new_zeros_symint(with_rows({1}, x));
  const at::Tensor index = rows.flatten();
  return at::cat({x.reshape_symint(with_rows({count}, x)), zeros})
      .index_select(0, index.where(index.ge(0).logical_and(index.lt(count)), count))
      .reshape_symint(with_rows(rows.sym_sizes(), x));
}

at::Tensor Args::gradient(const at::Tensor& upstream) const {
  const at::Tensor grad = upstream.contiguous();
  at::Tensor result = call(Args{grad, inverse, rows, /*checks_gradient=*/false});
  if (checks_gradient && is_direct(grad) && internals::holder_of_memory(grad))
    check_skipped_gradient(grad, rows, result);
  return result;
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_private<Args>(library);
}

}  // namespace leanops::ops::packing
