#pragma once

// What only Python knows. The Python package registers these as ops, and a C++ app does without them.

#include <ATen/core/Tensor.h>

namespace leanops::python {

/// Whether the tensor is a DTensor.
bool is_distributed(const at::Tensor& tensor);

/// `torch.manual_seed` only queues its seed until Python starts CUDA, which a call through `torch.ops` does not.
void start_cuda();

}  // namespace leanops::python
