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
  int64_t turned;  // channels; the rest are copied
  bool interleaved, transposed;
};

/// With Access::kIrregular, only the tables are not in aligned packs.
void launch_rotary(const RotaryArgs& args, const Launch& launch);

}  // namespace leanops::cuda
