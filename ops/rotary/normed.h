#pragma once

// An RMS norm of each head of query and key, and then their rotation, as Qwen3 and Gemma 3 have. For plans.
// On a GPU each direction is one kernel.

#include "ops/norm/args.h"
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

/// The norm of query's heads, or of key's.
norm::Args norm_of(const at::Tensor& heads, const OptionalTensor& weight, const HeadNorms& norms);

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

  /// Whether the GPU's kernel takes the call.
  bool has_kernel() const;

  /// One of `grads` may be undefined. The kernel may write those of query and key `into` tensors with aligned rows.
  NormedResults gradients(const Result& grads, GradDtype query_weight_dtype, GradDtype key_weight_dtype,
                          const Result& into = {}) const;
};

/// Forward if `grads` are undefined. Only a build with CUDA defines it.
void normed_on_cuda(const NormedArgs& args, const Args::Result& grads, const NormedResults& out);

}  // namespace leanops::ops::rotary
