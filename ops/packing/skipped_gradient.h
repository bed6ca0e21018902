#pragma once

// A program that reads padded positions sends a gradient there, which is how we notice.

#include <ATen/core/Tensor.h>

namespace leanops::ops::packing {

/// Looks at the contiguous `grad` where `packed_rows` is negative. A finite number other than zero makes this backward
/// pass raise. Any other is an overflow, which a loss scaler must see, so it becomes a NaN in `packed_grad`.
void check_skipped_gradient(const at::Tensor& grad, const at::Tensor& packed_rows, const at::Tensor& packed_grad);

/// The same on a GPU, where nothing waits for the kernel until backward ends.
void check_on_cuda(const at::Tensor& grad, const at::Tensor& packed_rows, const at::Tensor& packed_grad);

[[noreturn]] void refuse_skipped_gradient();

}  // namespace leanops::ops::packing
