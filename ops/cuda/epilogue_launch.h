#pragma once

#include "ops/cuda/launch.h"
#include "ops/math/epilogue.h"

namespace leanops::cuda {

/// (first, second) is (x, residual) forward and (grad, x) backward.
struct EpilogueArgs {
  Buffer out;
  int64_t numel;
  math::Stages stages;
  Operand first, second, bias;
  bool bias_repeats;  // with its walk's period; so does a missing one
  MaskArgs mask;
};

void launch_epilogue(math::Direction direction, const EpilogueArgs& args, const Launch& launch);

/// Launches the epilogue on memory that is [..., rows, columns] with the mask index running down the rows.
void launch_crossed_epilogue(math::Direction direction, const EpilogueArgs& args, int64_t rows, int64_t columns,
                             const Launch& launch);

/// The backward epilogue, whose values are also summed: flat position i counts toward `sums[i / step % channels]`.
/// Without stages or an output, that is the bias gradient alone. With stages, `step` is 1.
void launch_column_sums(const EpilogueArgs& args, Buffer sums, int64_t channels, int64_t step, const Launch& launch);

/// Does the work of `launch_epilogue`, or of `launch_column_sums` with a step of 1, if a leaner kernel suits it.
/// Without sums, `channels` is 1.
bool try_dense_epilogue(math::Direction direction, const EpilogueArgs& args, Buffer sums, int64_t channels,
                        const Launch& launch);

/// The bias gradient alone, for a `step` of kShortestRun or more. Vectors start afresh with each run of `step`
/// positions.
void launch_run_sums(const EpilogueArgs& args, Buffer sums, int64_t channels, int64_t step, const Launch& launch);
constexpr int64_t kShortestRun = 64;

}  // namespace leanops::cuda
