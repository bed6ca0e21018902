#pragma once

#include <leanops/export.h>
#include <leanops/options.h>

namespace leanops {

class DropoutOptions : public KeyOptions<DropoutOptions> {
  /// Dimensions along which the mask repeats.
  LEANOPS_OPTION(DropoutOptions, std::vector<int64_t>, shared_dims);
};

/// Zeroes each element with probability p and scales the rest by 1 / (1 - p). Backward keeps only the key.
LEANOPS_API at::Tensor dropout(const at::Tensor& x, double p = 0.5, bool training = true,
                               const DropoutOptions& options = {});

/// `dropout`, in place. Returns x.
LEANOPS_API at::Tensor dropout_(const at::Tensor& x, double p = 0.5, bool training = true,
                                const DropoutOptions& options = {});

}  // namespace leanops
