#include "ops/cuda/kernels.h"

#include "ops/cuda/call.h"
#include "ops/cuda/epilogue_launch.h"

namespace leanops::cuda {
namespace {

using math::Direction;

/// The arguments of any of the epilogue's launchers.
struct EpilogueJob {
  EpilogueArgs args;
  Direction direction;
  int64_t rows, columns;  // of a crossing, or else 0
  Buffer sums;
  int64_t channels, step;
};

void list_pointers(EpilogueJob& job, Pointers& list) {
  list(job.args.out, job.args.first, job.args.second, job.args.bias, job.args.mask, job.sums);
}

void launch_job(const EpilogueJob& job, const Launch& launch) {
  if (job.sums.data) {
    const auto launcher = job.step >= kShortestRun ? launch_run_sums : launch_column_sums;
    return launcher(job.args, job.sums, job.channels, job.step, launch);
  }
  job.rows == 0 ? launch_epilogue(job.direction, job.args, launch)
                : launch_crossed_epilogue(job.direction, job.args, job.rows, job.columns, launch);
}

EpilogueArgs epilogue_args(Call& call, const at::Tensor& out, const at::Tensor& first, const at::Tensor& second,
                           const Epilogue& epilogue, const MemoryOrder& order, const Walk& mask_walk) {
  call.has_rows_of(first.numel());
  const Operand bias = call.bias(epilogue.bias, order, epilogue.dim);
  const bool bias_repeats = !bias.buffer.data || bias.walk.axes[bias.walk.rank - 1].stride == 0;
  call.is_regular_if(bias_repeats);
  return {call.output(out),
          first.numel(),
          epilogue.stages(),
          call.operand(first, order),
          call.operand(second, order),
          bias,
          bias_repeats,
          call.mask(epilogue.mask, mask_walk)};
}

void run_epilogue(Direction direction, const at::Tensor& out, const at::Tensor& first, const at::Tensor& second,
                  const Epilogue& epilogue) {
  Call call(out);
  const MemoryOrder order(out);
  const Walk mask_walk = order.walk(epilogue.mask);
  EpilogueArgs args = epilogue_args(call, out, first, second, epilogue, order, mask_walk);
  const auto crossing = epilogue.mask.drops() ? crossing_of(mask_walk) : std::nullopt;
  if (!crossing) return call.launch(launch_job, {args, direction, 0, 0, {}, 0, 0});
  call.has_rows_of(crossing->columns);
  args.bias.vectorized &= crossing->columns % kVecSize == 0;
  call.launch(launch_job, {args, direction, crossing->rows, crossing->columns, {}, 0, 0});
}

void run_column_sums(const at::Tensor& out, const at::Tensor& sums, const at::Tensor& grad, const Epilogue& epilogue,
                     const MemoryOrder& order, int64_t step) {
  Call call(grad);
  const EpilogueArgs args = epilogue_args(call, out, grad, epilogue.x, epilogue, order, order.walk(epilogue.mask));
  const Buffer sums_buffer = call.elements(sums);
  if (step >= kShortestRun) call.has_rows_of(step);
  call.launch(launch_job, {args, Direction::kBackward, 0, 0, sums_buffer, sums.numel(), step});
}

}  // namespace

void run(const Epilogue& job, const at::Tensor& y) {
  run_epilogue(Direction::kForward, y, job.x, job.residual, job);
}

void run(const EpilogueBackward& job, const EpilogueGradients& out) {
  if (ran_in_two_passes(job, out, [](const auto& pass, const auto& outputs) { run(pass, outputs); })) return;
  if (!out.bias.defined()) return run_epilogue(Direction::kBackward, out.x, job.grad, job.forward.x, job.forward);
  run_column_sums(out.x, out.bias, job.grad, job.forward, order_for(out.x, job.grad), 1);
}

void run(const BiasGradient& job, const at::Tensor& sums) {
  const MemoryOrder order(job.grad);
  run_column_sums({}, sums, job.grad, {}, order, order.step_of(job.dim));
}

}  // namespace leanops::cuda
