#pragma once

// The definition, a block of the weights at a time so that memory stays bounded. It takes any call, empty ones too.

#include "ops/scaled_dot_product_attention/args.h"

namespace leanops::ops::attention {

void blockwise_forward(const Args& args, const Args::Result& out);
void blockwise_backward(const BackwardArgs& args, const Gradients& out);

}  // namespace leanops::ops::attention
