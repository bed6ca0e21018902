#pragma once

// An RMS norm of each head of query and key, and then their rotation, as Qwen3 and Gemma 3 have. For converted models.
// On a GPU each direction is one kernel. A call that is traced or transformed runs as the three ops.

#include "ops/rotary/args.h"

namespace leanops::ops::rotary {

struct HeadNorms {
  OptionalTensor query_weight, key_weight;
  double eps = 0, weight_offset = 0;
};

/// The rotated query and key, or the gradients of those and of the weights.
struct NormedResults {
  at::Tensor query, key, query_weight, key_weight;
};

/// It is never `transposed`.
struct NormedArgs : Args {
  HeadNorms norms;

  auto fields() {
    return std::tie(query, key, cos, sin, norms.query_weight, norms.key_weight, interleaved, norms.eps,
                    norms.weight_offset);
  }
  void check() const;
  Result run() const;
  Result definition() const;

  /// One of `grads` may be undefined. The kernel may write those of query and key `into` tensors with aligned rows.
  NormedResults gradients(const Result& grads, GradDtype query_weight_dtype, GradDtype key_weight_dtype,
                          const Result& into = {}) const;
};

Args::Result apply(const NormedArgs& args);

/// `run`, as one node if a gradient is needed. It is in autograd/rotary.cpp.
Args::Result as_one_node(const NormedArgs& args);

/// Forward if `grads` are undefined. Only a build with CUDA defines it.
void normed_on_cuda(const NormedArgs& args, const Args::Result& grads, const NormedResults& out);

}  // namespace leanops::ops::rotary
