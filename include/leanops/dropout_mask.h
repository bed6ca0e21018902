#pragma once

#include <leanops/export.h>
#include <leanops/options.h>

namespace leanops {

class DropoutMaskOptions : public WindowOptions<DropoutMaskOptions> {
  /// Dimensions along which the mask repeats.
  LEANOPS_OPTION(DropoutMaskOptions, std::vector<int64_t>, shared_dims);
};

/// The mask that `dropout` applies with this key: bool, true where kept, on the key's device.
LEANOPS_API at::Tensor dropout_mask(at::IntArrayRef size, double p, const at::Tensor& key,
                                    const DropoutMaskOptions& options = {});

}  // namespace leanops
