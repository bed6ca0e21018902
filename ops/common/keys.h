#pragma once

// Where a call's key comes from, and where it lives.

#include "ops/common/mask.h"

namespace leanops {

/// Whether a call on x goes straight to a kernel of ours, with no tracer or transform on the way.
bool reaches_kernel(const at::Tensor& x);

/// int64 or uint64, of shape [2]. With `any_number`, of shape [..., 2].
void check_key(const char* op, const at::Tensor& key, bool any_number = false);

/// At most one of the two, on `device` or on the CPU.
void check_key_source(const char* op, at::Device device, const OptionalTensor& key,
                      const std::optional<at::Generator>& generator);

/// A fresh key on `device`, by way of the CPU if the generator is there.
at::Tensor draw_key(const char* op, at::Device device, const std::optional<at::Generator>& generator);

/// The two random words of a key, as eager mode draws them.
at::Tensor random_words(at::Device device, const std::optional<at::Generator>& generator);

/// The given key, else a fresh one, placed where a private op on x can use it.
at::Tensor key_for(const char* op, const at::Tensor& x, const OptionalTensor& key,
                   const std::optional<at::Generator>& generator);

/// Our kernels read a CPU key whatever x's device; compilers, transforms and other devices need the two together.
at::Tensor key_beside(const at::Tensor& x, const at::Tensor& key);

/// A key on the CPU, made without a call to any op.
at::Tensor host_key(math::Key key);

/// The words of a contiguous key on the CPU.
inline math::Key read_key(const at::Tensor& key) {
  const auto* words = static_cast<const uint64_t*>(key.const_data_ptr());
  return {words[0], words[1]};
}

}  // namespace leanops
