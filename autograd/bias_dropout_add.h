#pragma once

#include "autograd/function.h"
#include "ops/bias_add.h"
#include "ops/bias_dropout_add.h"

namespace leanops::autograd {

/// The gradients of x and the bias. x and the bias are given only if there is an activation.
inline variable_list epilogue_gradients(const at::Tensor& grad, const OptionalTensor& x, const OptionalTensor& bias,
                                        const Mask& mask, int64_t activation, WantedAs x_dtype, WantedAs bias_dtype) {
  const bool passes_through = !x && !mask.drops() && (!x_dtype || x_dtype == grad.scalar_type());
  if (passes_through || (!x_dtype && !bias_dtype)) {
    return {x_dtype ? grad : at::Tensor(),
            bias_dtype ? keyed::bias_add_backward(grad, grad.dim() - 1, *bias_dtype, /*cublas=*/false) : at::Tensor()};
  }
  return with_gaps(keyed::bias_dropout_add_backward(grad, x, bias, mask.key, mask.p, mask.index_map, activation,
                                                    x_dtype, bias_dtype),
                   {x_dtype, bias_dtype});
}

}  // namespace leanops::autograd
