#pragma once

// What a device may provide for attention. As with Backend, the op allocates the outputs and this fills them in.

#include <cmath>

#include "ops/attention/operands.h"
#include "ops/mask.h"

namespace leanops {

/// One call, with its operands `aligned`.
struct Attention : AttentionOperands {
  Mask mask;
  bool is_causal = false;
  std::optional<double> given_scale;

  double scale() const {
    if (given_scale) return *given_scale;
    const int64_t width = query.sym_size(-1).guard_int(__FILE__, __LINE__);
    return 1 / std::sqrt(static_cast<double>(std::max<int64_t>(width, 1)));
  }
};

/// The gradient of each operand, undefined where it is not wanted.
using AttentionGradients = AttentionOperands;

/// No operand is empty. Every tensor has any strides, except `statistics`, which is contiguous.
class AttentionBackend {
 public:
  virtual ~AttentionBackend() = default;

  virtual void forward(const at::Tensor& output, const at::Tensor& statistics, const Attention& attention) const = 0;

  virtual void backward(const AttentionGradients& gradients, const at::Tensor& grad, const at::Tensor& statistics,
                        const Attention& attention) const = 0;
};

/// Makes the CPU's kernels known while the library loads.
struct CpuAttentionRegistration {
  explicit CpuAttentionRegistration(const AttentionBackend& backend);
};

/// The plain definition, a block of queries at a time so that memory stays linear. It also takes empty operands.
const AttentionBackend& blockwise_attention();

/// Null if the operands are only shapes.
const AttentionBackend* backend_for(const Attention& attention);

}  // namespace leanops
