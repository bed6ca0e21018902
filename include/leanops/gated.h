#pragma once

#include <leanops/export.h>
#include <leanops/options.h>

#include <string>

namespace leanops {

class GatedOptions : public KeyOptions<GatedOptions> {
  /// "none", "relu", "gelu", "gelu_tanh" or "silu".
  LEANOPS_OPTION(GatedOptions, std::string, activation) = "silu";
};

/// dropout(activation(gate) * up) in one pass. The result has the dtype of `gate * up`.
LEANOPS_API at::Tensor gated(const at::Tensor& gate, const at::Tensor& up, double p = 0.0, bool training = true,
                             const GatedOptions& options = {});

}  // namespace leanops
