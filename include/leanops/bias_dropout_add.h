#pragma once

#include <leanops/export.h>
#include <leanops/options.h>

#include <string>

namespace leanops {

class BiasDropoutAddOptions : public KeyOptions<BiasDropoutAddOptions> {
  /// "none", "relu", "gelu", "gelu_tanh" or "silu".
  LEANOPS_OPTION(BiasDropoutAddOptions, std::string, activation) = "none";
};

/// residual + dropout(activation(x + bias)) in one pass. The result has the residual's dtype, else x's.
LEANOPS_API at::Tensor bias_dropout_add(const at::Tensor& x, const std::optional<at::Tensor>& bias = std::nullopt,
                                        const std::optional<at::Tensor>& residual = std::nullopt, double p = 0.0,
                                        bool training = true, const BiasDropoutAddOptions& options = {});

}  // namespace leanops
