#pragma once

// Rows may start at any element. Losses, softmax stats and the upstream gradient are in the compute type.

#include "ops/cuda/launch.h"
#include "ops/math/cross_entropy.h"

namespace leanops::cuda {

/// Holds the strides of rows that are numbered through [outer, inner].
struct RowStrides {
  int64_t outer, inner;
};

struct LossArgs {
  Buffer logits;
  const int64_t* target;
  void* softmax_stats;  // a math::SoftmaxStats
  RowStrides logits_strides, target_strides;
  Divisor inner;
  int64_t rows, classes, ignore_index;
  double smoothing;
  float float_smoothing;
  bool transforms;
  math::LogitTransform<double> transform;
  math::LogitTransform<float> float_transform;
};

/// Writes the softmax stats, and to `loss` that of each row, or else one number. If `copy` has data, it gets the
/// logits.
void launch_loss(const LossArgs& args, const Buffer& copy, void* loss, bool reduces, bool averages,
                 const Launch& launch);

struct LossGradientArgs : LossArgs {
  const void* grad;
  RowStrides grad_strides;
  Buffer out;  // [rows, classes], of the logits' dtype
  int64_t out_stride;
};

void launch_loss_gradient(const LossGradientArgs& args, const Launch& launch);

}  // namespace leanops::cuda
