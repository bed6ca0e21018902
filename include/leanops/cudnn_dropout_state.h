#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <leanops/export.h>

#include <cstdint>
#include <memory>

namespace leanops {

namespace vendor {
class DropoutState;
}

/// The random state of `cudnn_dropout`, seeded once and advanced by each call. Threads and streams may share one.
/// Make it with `c10::make_intrusive<CudnnDropoutState>(seed)`. It takes GPU memory at its first CUDA tensor.
class LEANOPS_API CudnnDropoutState final : public torch::CustomClassHolder {
 public:
  explicit CudnnDropoutState(int64_t seed);
  ~CudnnDropoutState() override;

  /// Starts again, as a new state with this seed would.
  void manual_seed(int64_t seed);
  int64_t initial_seed() const;

  /// The saved form: a 1-D uint8 tensor on the CPU, whose length changes at the first CUDA tensor.
  at::Tensor get_state() const;

  /// Goes on from a saved form. A truncated or corrupt one, or one from a later version, is refused and changes
  /// nothing.
  void set_state(const at::Tensor& saved);

  /// The size of cuDNN's generators in this state: 0 until it meets a CUDA tensor or loads a state that has.
  int64_t state_bytes() const;

  /// The bytes that a CUDA call on `numel` elements keeps for backward.
  int64_t reserve_bytes(int64_t numel) const;

 private:
  friend class vendor::DropoutState;
  std::unique_ptr<vendor::DropoutState> state_;
};

}  // namespace leanops
