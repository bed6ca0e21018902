#pragma once

#include <leanops/export.h>
#include <leanops/options.h>

namespace leanops {

class ValueOptions {
  /// The dtype of the result; that of `data` if unset.
  LEANOPS_OPTION(ValueOptions, std::optional<at::ScalarType>, dtype);
};

/// A fresh tensor of shape batch_shape + data.shape that holds `data` once for each sample. The gradient of `data` is
/// the sum over the batch.
LEANOPS_API at::Tensor value(const at::Tensor& data, at::IntArrayRef batch_shape = {},
                             const ValueOptions& options = {});

}  // namespace leanops
