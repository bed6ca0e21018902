#pragma once

#include <ATen/core/Tensor.h>

namespace leanops {

namespace keyed {
at::Tensor bias_add(const at::Tensor& x, const at::Tensor& bias, int64_t dim, bool cublas);
at::Tensor bias_add_backward(const at::Tensor& grad, int64_t dim, at::ScalarType bias_dtype, bool cublas);
}  // namespace keyed

namespace plain {
at::Tensor bias_add(const at::Tensor& x, const at::Tensor& bias, int64_t dim, bool cublas);
at::Tensor bias_add_backward(const at::Tensor& grad, int64_t dim, at::ScalarType bias_dtype, bool cublas = false);
}  // namespace plain

}  // namespace leanops
