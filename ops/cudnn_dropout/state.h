#pragma once

#include <leanops/cudnn_dropout_state.h>

#include <cstdint>
#include <memory>
#include <mutex>

#include "ops/cudnn_dropout/saved_state.h"
#include "ops/vendor/generators.h"

namespace leanops::vendor {

/// What a CudnnDropoutState holds. Threads take turns, and a method that throws changes nothing.
class DropoutState {
 public:
  using MakeGenerators = std::unique_ptr<Generators> (*)(at::Device);

  static DropoutState& of(CudnnDropoutState& state) { return *state.state_; }

  int64_t seed() const;
  size_t generator_bytes() const;
  SavedState save() const;

  /// Generators on a GPU are overwritten where they are, so that captured graphs follow.
  void load(SavedState saved);

  /// The key of the next call that cuDNN does not support: (seed, calls so far), on the CPU.
  at::Tensor next_key();

  /// Draws from the generators, after bringing them to `device` if they are not there.
  void draw(at::Device device, MakeGenerators make_generators, const Generators::Draw& draw);

 private:
  SavedState save_locked() const;

  mutable std::mutex mutex_;
  SavedState host_;  // Holds generators only while `on_gpu_` is null.
  std::unique_ptr<Generators> on_gpu_;
};

}  // namespace leanops::vendor
