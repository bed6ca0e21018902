#include <leanops/bias_add.h>

#include "ops/bias_add/args.h"
#include "ops/common/checks.h"
#include "ops/common/private_op.h"

namespace leanops::ops::bias_add {
namespace {

void check_dim(int64_t dim, const at::Tensor& tensor) {
  LEANOPS_CHECK_VALUE(checked_dim(Args::kOp, "dim", dim, tensor.dim()) == dim, Args::kOp,
                      "dim must not be negative, but got ", dim);
}

at::Tensor public_op(const at::Tensor& x, const at::Tensor& bias, int64_t dim, std::string_view backend) {
  const ReferenceOperand reference(Args::kOp, "x", x);
  const int64_t along = checked_dim(Args::kOp, "dim", dim, x.dim());
  reference.check_runs_along("bias", bias, dim);
  // "auto" is "native": cuBLAS is no faster in either direction.
  checked_choice(Args::kOp, "backend", backend, {"auto", "native", "cublas"});
  return call(Args{x, bias, along, backend == "cublas"});
}

}  // namespace

void Args::check() const {
  const ReferenceOperand reference(kOp, "x", x);
  check_dim(dim, x);
  reference.check_runs_along("bias", bias, dim);
}

at::Tensor Args::definition() const {
  std::vector<c10::SymInt> shape(x.dim(), 1);
  shape[dim] = bias.sym_size(0);
  return x.to(compute_dtype(x, bias)).add(bias.view_symint(shape)).to(x.scalar_type());
}

void BackwardArgs::check() const {
  check_floating(kOp, "the gradient", grad);
  check_dim(dim, grad);
  check_wanted(kOp, {bias_dtype});
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_composite(library,
                   torch::schema("bias_add(Tensor x, Tensor bias, int dim=-1, *, str backend=\"auto\") -> Tensor"),
                   TORCH_FN(public_op));
  define_private<Args>(library);
  define_private<BackwardArgs>(library);
}

}  // namespace leanops::ops::bias_add

at::Tensor leanops::bias_add(const at::Tensor& x, const at::Tensor& bias, int64_t dim, const BiasAddOptions& options) {
  static const auto op = find_op<decltype(ops::bias_add::public_op)>("leanops::bias_add");
  return op.call(x, bias, dim, options.backend());
}
