#pragma once

#include "ops/common/outputs.h"

namespace leanops::ops::rotary {

/// The op is linear in query and key, so with `transposed` it is its own backward.
struct Args {
  static constexpr const char* kOp = "rotary";
  static constexpr const char* kSchema =
      "_rotary(Tensor query, Tensor key, Tensor cos, Tensor sin, bool interleaved, bool transposed) "
      "-> (Tensor, Tensor)";
  using Result = std::tuple<at::Tensor, at::Tensor>;

  at::Tensor query, key, cos, sin;
  bool interleaved, transposed;

  auto fields() { return std::tie(query, key, cos, sin, interleaved, transposed); }
  void check() const;
  Result allocate() const { return {at::empty_like(query), at::empty_like(key)}; }
  bool is_empty() const { return query.numel() == 0 && key.numel() == 0; }
  Result definition() const;
};

/// The gradients of cos and sin, in ATen calls, as few models train them. One of `grads` may be undefined.
std::pair<at::Tensor, at::Tensor> cos_sin_gradients(const Args& args, at::TensorList grads, GradDtype cos_dtype,
                                                    GradDtype sin_dtype);

/// Applies RoPE below the dispatcher, so every tensor `is_kernel_readable`. `out` may be query and key themselves,
/// since a kernel reads each element before it writes that.
void run_into(const Args& args, const Args::Result& out);

/// Only a build with CUDA defines it.
void on_cuda(const Args& args, const Args::Result& out);

/// Calls a kernel, whose tensors must all have at most four dimensions and an unbroken last one.
void run_on_rows(const Args& args, const Args::Result& out, void (*kernel)(const Args&, const Args::Result&));

}  // namespace leanops::ops::rotary
