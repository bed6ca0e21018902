#pragma once

#include "ops/cuda/launch.h"

namespace leanops::cuda {

/// [batch, heads, L, channels], with the strides of the first three.
struct HeadRows {
  Buffer buffer;
  int64_t batch, head, position;
};

struct RotaryArgs {
  HeadRows in[2], out[2];  // query, then key
  HeadRows cos, sin;
  int64_t batch, query_heads, key_heads, length, width;
  int64_t rotary_dim;  // channels; the rest are copied
  bool interleaved, transposed;
};

/// With Access::kIrregular, only cos and sin are not in aligned vectors.
void launch_rotary(const RotaryArgs& args, const Launch& launch);

/// RoPE covers each whole head, whose width is a power of two from 16 to 512, and everything is in aligned vectors.
struct NormedRotaryArgs : RotaryArgs {
  Buffer weights[2];
  float eps, weight_offset;
  HeadRows grad[2];        // going back, when `out` gets the gradients of `in`
  Buffer grad_weights[2];  // both or neither
};

/// The way back if `args.transposed`.
void launch_normed_rotary(const NormedRotaryArgs& args, const Launch& launch);

}  // namespace leanops::cuda
