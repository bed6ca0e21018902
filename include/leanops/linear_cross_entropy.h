#pragma once

#include <leanops/export.h>
#include <leanops/options.h>

#include <string>

namespace leanops {

class LinearCrossEntropyOptions {
  LEANOPS_OPTION(LinearCrossEntropyOptions, int64_t, ignore_index) = -100;
  /// "none", "mean" or "sum".
  LEANOPS_OPTION(LinearCrossEntropyOptions, std::string, reduction) = "mean";
  LEANOPS_OPTION(LinearCrossEntropyOptions, double, label_smoothing) = 0.0;
  LEANOPS_OPTION(LinearCrossEntropyOptions, double, scale) = 1.0;
  LEANOPS_OPTION(LinearCrossEntropyOptions, std::optional<double>, softcap);
};

/// The cross entropy of z = scale * (x @ weight^T + bias), or of softcap * tanh(z / softcap), with only a slice of z in
/// memory at a time. The loss is float32, or float64 for float64 operands.
LEANOPS_API at::Tensor linear_cross_entropy(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& target,
                                            const std::optional<at::Tensor>& bias = std::nullopt,
                                            const LinearCrossEntropyOptions& options = {});

}  // namespace leanops
