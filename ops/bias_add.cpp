#include "ops/bias_add.h"

#include <leanops/bias_add.h>

#include "ops/backend.h"
#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/outputs.h"

namespace leanops {
namespace {

at::Tensor public_bias_add(const at::Tensor& x, const at::Tensor& bias, int64_t dim, std::string_view backend) {
  constexpr const char* op = "bias_add";
  check_floating(op, "x", x);
  const int64_t along = checked_dim(op, "dim", dim, x.dim());
  check_runs_along(op, "bias", bias, x, dim);
  // "auto" is "native": cuBLAS is no faster in either direction (docs/benchmarks.md).
  checked_choice(op, "backend", backend, {"auto", "native", "cublas"});
  return keyed::bias_add(x, bias, along, backend == "cublas");
}

at::Tensor bias_add_kernel(const at::Tensor& x, const at::Tensor& bias, int64_t dim, bool cublas) {
  at::Tensor y = at::empty_like(x);
  if (const Backend* backend = backend_for(y)) {
    const Epilogue epilogue{x, bias, {}, {}, Activation::kNone, dim};
    cublas ? backend->cublas_bias_add(y, epilogue) : backend->epilogue(y, epilogue);
  }
  return y;
}

at::Tensor bias_add_backward_kernel(const at::Tensor& grad, int64_t dim, at::ScalarType bias_dtype, bool cublas) {
  at::Tensor sums = sums_along(grad, dim, bias_dtype);
  if (const Backend* backend = backend_for(grad)) {
    cublas ? backend->cublas_bias_gradient(sums, grad, dim) : backend->bias_gradient(sums, grad, dim);
  }
  return sums;
}

}  // namespace

at::Tensor plain::bias_add(const at::Tensor& x, const at::Tensor& bias, int64_t dim, bool /*cublas*/) {
  std::vector<c10::SymInt> shape(x.dim(), 1);
  shape[dim] = bias.sym_size(0);
  return x.to(compute_dtype(x, bias)).add(bias.view_symint(shape)).to(x.scalar_type());
}

at::Tensor plain::bias_add_backward(const at::Tensor& grad, int64_t dim, at::ScalarType bias_dtype, bool /*cublas*/) {
  const c10::SymInt features = grad.sym_size(dim);
  const at::ScalarType sum_dtype = c10::promoteTypes(compute_dtype(grad), bias_dtype);
  return grad.to(sum_dtype).movedim(dim, -1).sum_to_size_symint({features}).to(bias_dtype);
}

at::Tensor keyed::bias_add(const at::Tensor& x, const at::Tensor& bias, int64_t dim, bool cublas) {
  static const auto op = find_op<decltype(bias_add_kernel)>("leanops::_bias_add");
  return op.call(x, bias, dim, cublas);
}

at::Tensor keyed::bias_add_backward(const at::Tensor& grad, int64_t dim, at::ScalarType bias_dtype, bool cublas) {
  static const auto op = find_op<decltype(bias_add_backward_kernel)>("leanops::_bias_add_backward");
  return op.call(grad, dim, bias_dtype, cublas);
}

at::Tensor bias_add(const at::Tensor& x, const at::Tensor& bias, int64_t dim, const BiasAddOptions& options) {
  static const auto op = find_op<decltype(public_bias_add)>("leanops::bias_add");
  return op.call(x, bias, dim, options.backend());
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_composite(library,
                   torch::schema("bias_add(Tensor x, Tensor bias, int dim=-1, *, str backend=\"auto\") -> Tensor"),
                   TORCH_FN(public_bias_add));
  define_kernel(library, "_bias_add(Tensor x, Tensor bias, int dim, bool cublas) -> Tensor", TORCH_FN(bias_add_kernel),
                TORCH_FN(plain::bias_add));
  define_kernel(library, "_bias_add_backward(Tensor grad, int dim, ScalarType bias_dtype, bool cublas) -> Tensor",
                TORCH_FN(bias_add_backward_kernel), TORCH_FN(plain::bias_add_backward));
}

}  // namespace leanops
