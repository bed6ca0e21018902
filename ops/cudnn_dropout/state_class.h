#pragma once

#include <leanops/cudnn_dropout_state.h>
#include <torch/custom_class.h>

namespace leanops {

/// Makes the type known to torch. Call it before registering anything whose schema names the type: the order in which
/// files are initialised is not defined.
inline torch::class_<CudnnDropoutState>& state_class() {
  static torch::class_<CudnnDropoutState> known("leanops", "CudnnDropoutState");
  return known;
}

}  // namespace leanops
