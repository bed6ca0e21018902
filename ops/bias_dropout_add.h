#pragma once

#include <string_view>

#include "ops/mask.h"
#include "ops/math/activation.h"
#include "ops/outputs.h"

namespace leanops {

math::Activation checked_activation(const char* op, std::string_view name);

/// Checks x and the tensors that the fused ops add to it.
void check_addends(const char* op, const at::Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual);

/// The gradient of a vector that runs along the last dimension, or undefined if it is not wanted.
at::Tensor plain_column_sums(const at::Tensor& grad, WantedAs dtype);

using BiasDropoutAdd = at::Tensor(const at::Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual,
                                  const OptionalTensor& key, double p, c10::SymIntArrayRef index_map,
                                  int64_t activation);

/// Gives the gradients of x and the bias. It needs their values only if there is an activation.
using BiasDropoutAddBackward = std::vector<at::Tensor>(const at::Tensor& grad, const OptionalTensor& x,
                                                       const OptionalTensor& bias, const OptionalTensor& key, double p,
                                                       c10::SymIntArrayRef index_map, int64_t activation,
                                                       WantedAs x_dtype, WantedAs bias_dtype);

namespace keyed {
BiasDropoutAdd bias_dropout_add;
BiasDropoutAddBackward bias_dropout_add_backward;
}  // namespace keyed

namespace plain {
BiasDropoutAdd bias_dropout_add;
BiasDropoutAddBackward bias_dropout_add_backward;
}  // namespace plain

}  // namespace leanops
