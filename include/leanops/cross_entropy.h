#pragma once

#include <leanops/export.h>
#include <leanops/options.h>

#include <string>

namespace leanops {

class CrossEntropyOptions {
  LEANOPS_OPTION(CrossEntropyOptions, int64_t, ignore_index) = -100;
  /// "none", "mean" or "sum".
  LEANOPS_OPTION(CrossEntropyOptions, std::string, reduction) = "mean";
  LEANOPS_OPTION(CrossEntropyOptions, double, label_smoothing) = 0.0;
};

/// The loss of logits [..., classes] on int64 class indices [...]. It is float32, or float64 for float64 logits.
LEANOPS_API at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& target,
                                     const CrossEntropyOptions& options = {});

}  // namespace leanops
