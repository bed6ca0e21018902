#pragma once

#include <leanops/export.h>
#include <leanops/options.h>

#include <string>

namespace leanops {

class BiasAddOptions {
  /// "auto", "native" or "cublas". On the CPU all three are the native kernel.
  LEANOPS_OPTION(BiasAddOptions, std::string, backend) = "auto";
};

/// Adds a 1-D bias along `dim`. The result has x's dtype.
LEANOPS_API at::Tensor bias_add(const at::Tensor& x, const at::Tensor& bias, int64_t dim = -1,
                                const BiasAddOptions& options = {});

}  // namespace leanops
