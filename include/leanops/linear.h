#pragma once

#include <leanops/export.h>
#include <leanops/options.h>

#include <string>

namespace leanops {

class LinearOptions : public KeyOptions<LinearOptions> {
  /// "none", "relu", "gelu", "gelu_tanh" or "silu".
  LEANOPS_OPTION(LinearOptions, std::string, activation) = "none";
};

/// residual + dropout(activation(x weight^T + bias)) as one autograd node. The result has the residual's dtype, else
/// that of the matmul.
LEANOPS_API at::Tensor linear(const at::Tensor& x, const at::Tensor& weight,
                              const std::optional<at::Tensor>& bias = std::nullopt,
                              const std::optional<at::Tensor>& residual = std::nullopt, double p = 0.0,
                              bool training = true, const LinearOptions& options = {});

}  // namespace leanops
