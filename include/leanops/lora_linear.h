#pragma once

#include <leanops/export.h>
#include <leanops/options.h>

namespace leanops {

class LoraLinearOptions : public KeyOptions<LoraLinearOptions> {};

/// x weight^T + bias + scale dropout(x) down^T up^T as one autograd node. `down` is [rank, in] and `up` is [out, rank].
/// They and the bias are rounded to the dtype of the first matmul, which the result has too.
LEANOPS_API at::Tensor lora_linear(const at::Tensor& x, const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                                   const at::Tensor& down, const at::Tensor& up, double scale = 1.0, double p = 0.0,
                                   bool training = true, const LoraLinearOptions& options = {});

}  // namespace leanops
