#pragma once

// Which kernel runs a call. The choice is a pure function of the facts below, so any machine can work out a GPU's.

#include "ops/common/torch_internals.h"
#include "ops/scaled_dot_product_attention/operands.h"

namespace leanops::ops::attention {

enum class Kernel : uint8_t {
  kTorch,      // torch's function, with torch's dropout mask
  kCpu,        // ours, a tile at a time
  kFlash,      // ours, on tensor cores
  kBlockwise,  // our definition, a block of the weights at a time
  kMath,       // our definition, whole, under autograd
};

struct DeviceFacts {
  bool is_cpu;
  bool has_flash_kernels;  // it is an Ampere GPU or later, and this build has code for it

  static DeviceFacts of(at::Device device);
};

struct HeadFacts {
  at::ScalarType dtype;
  c10::SymInt width, value_width;

  static HeadFacts of(const Operands& operands) {
    return {operands.query.scalar_type(), operands.query.sym_size(-1), operands.value.sym_size(-1)};
  }
};

struct CallFacts {
  HeadFacts heads;
  double dropout_p;
  bool asks_for_our_mask;  // by a key, a generator or a window
  bool is_decomposed;
  bool prefers_flash;
  bool has_two_masks = false;        // a bool one beside an additive one
  bool has_mask_and_causal = false;  // and torch's function would refuse the pair
  bool is_distributed = false;
  bool is_empty = false;
  bool has_sequences = false;  // which torch's function needs padded
  bool excludes_torch = false;
  internals::AttentionBackends backends = internals::attention_backends();
};

/// The kernel behind our private op.
Kernel own_kernel(const DeviceFacts& device, const HeadFacts& heads);

Kernel choose_kernel(const DeviceFacts& device, const CallFacts& call);

inline bool has_flash_kernel(const Operands& operands) {
  return own_kernel(DeviceFacts::of(operands.query.device()), HeadFacts::of(operands)) == Kernel::kFlash;
}

/// Only a build with CUDA defines it.
bool flash_kernels_are_built(at::Device device);

}  // namespace leanops::ops::attention
