#pragma once

#include <leanops/cudnn_dropout_state.h>
#include <leanops/export.h>
#include <leanops/options.h>

namespace leanops {

class CudnnDropoutOptions {
  /// Where the mask comes from. If null, each call seeds cuDNN from torch's CPU generator, which is much slower.
  LEANOPS_OPTION(CudnnDropoutOptions, c10::intrusive_ptr<CudnnDropoutState>, state);
};

/// Dropout by cuDNN, with cuDNN's own mask. A dropped inf or NaN is 0. CPU tensors take the native kernel.
LEANOPS_API at::Tensor cudnn_dropout(const at::Tensor& x, double p = 0.5, bool training = true,
                                     const CudnnDropoutOptions& options = {});

}  // namespace leanops
