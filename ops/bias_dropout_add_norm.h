#pragma once

#include <string_view>
#include <tuple>

#include "ops/mask.h"
#include "ops/outputs.h"

namespace leanops {

/// Checks both, and returns whether the norm subtracts the mean.
bool checked_norm_is_centred(const char* op, std::string_view norm, double eps);

/// (normed, total, statistics)
using NormOutputs = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

using BiasDropoutAddNorm = NormOutputs(const at::Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual,
                                       const at::Tensor& norm_weight, const OptionalTensor& norm_bias,
                                       const OptionalTensor& key, double p, c10::SymIntArrayRef index_map, bool centred,
                                       double eps, int64_t out_dtype_id);

/// Gives the gradients of x, bias, residual, norm_weight and norm_bias.
using BiasDropoutAddNormBackward = std::vector<at::Tensor>(const at::Tensor& grad_normed,
                                                           const OptionalTensor& grad_total, const at::Tensor& total,
                                                           const at::Tensor& statistics, const at::Tensor& norm_weight,
                                                           const OptionalTensor& key, double p,
                                                           c10::SymIntArrayRef index_map, double eps, WantedAs x_dtype,
                                                           WantedAs bias_dtype, WantedAs residual_dtype,
                                                           WantedAs norm_weight_dtype, WantedAs norm_bias_dtype);

namespace keyed {
BiasDropoutAddNorm bias_dropout_add_norm;
BiasDropoutAddNormBackward bias_dropout_add_norm_backward;
}  // namespace keyed

namespace plain {
BiasDropoutAddNorm bias_dropout_add_norm;
BiasDropoutAddNormBackward bias_dropout_add_norm_backward;
}  // namespace plain

}  // namespace leanops
