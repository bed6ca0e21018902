#pragma once

#include "ops/mask.h"

namespace leanops {

void check_key(const char* op, const at::Tensor& key);

/// At most one of the two, on x's device or on the CPU.
void check_key_source(const char* op, const at::Tensor& x, const OptionalTensor& key,
                      const std::optional<at::Generator>& generator);

/// The given key, else a fresh one, placed where a private op on x can use it.
at::Tensor key_for(const char* op, const at::Tensor& x, const OptionalTensor& key,
                   const std::optional<at::Generator>& generator);

/// Our kernels read a CPU key whatever x's device; compilers, transforms and other devices need the two together.
at::Tensor key_beside(const at::Tensor& x, const at::Tensor& key);

/// The words of a contiguous key on the CPU.
inline math::Key read_key(const at::Tensor& key) {
  const auto* words = static_cast<const uint64_t*>(key.const_data_ptr());
  return {words[0], words[1]};
}

/// What `new_key` draws from a CUDA generator whose seed and Philox offset are these.
math::Key key_drawn_at(uint64_t seed, uint64_t philox_offset);

}  // namespace leanops
