#pragma once

// The private ops behind cudnn_dropout.

#include <leanops/cudnn_dropout.h>

#include <tuple>

namespace leanops {

using DroppedAndReserve = std::tuple<at::Tensor, at::Tensor>;

/// cuDNN's forward on a CUDA tensor, from a 0-dim int64 seed on the CPU or from a state.
DroppedAndReserve cudnn_dropout_forward(const at::Tensor& x, double p, const at::Tensor& seed);
DroppedAndReserve cudnn_dropout_forward(const at::Tensor& x, double p,
                                        const c10::intrusive_ptr<CudnnDropoutState>& state);

/// Drops by a mask that is already drawn, which makes it its own gradient. On CUDA `mask` is cuDNN's reserve space,
/// whose bits follow the memory of a tensor with strides `stride`. On other devices it is a key.
at::Tensor cudnn_dropout_replay(const at::Tensor& x, double p, const at::Tensor& mask,
                                at::OptionalSymIntArrayRef stride);

/// Refuses during CUDA graph capture.
void check_cudnn_may_seed(at::Device device);

DroppedAndReserve allocate_cudnn_dropout(const at::Tensor& x);
at::Tensor allocate_cudnn_dropout_replay(const at::Tensor& x, at::OptionalSymIntArrayRef stride);

}  // namespace leanops
