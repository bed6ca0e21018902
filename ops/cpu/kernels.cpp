// The CPU kernels that several ops share.

#include "ops/cpu/bias_gradient.h"
#include "ops/cpu/epilogue.h"
#include "ops/cpu/levels.h"

namespace leanops::cpu {

template <>
void run_at<kLevel>(const Epilogue& job, const at::Tensor& y) {
  CPU_CAPABILITY::run_epilogue<math::Direction::kForward>(y, {}, job.x, job.residual, job);
}

template <>
void run_at<kLevel>(const BiasGradient& job, const at::Tensor& sums) {
  CPU_CAPABILITY::with_dtype(is_double(sums) ? at::kDouble : job.grad.scalar_type(), [&](auto type) {
    CPU_CAPABILITY::run_bias_gradient<decltype(type)>(sums, job.grad, job.dim);
  });
}

template <>
void run_at<kLevel>(const EpilogueBackward& job, const EpilogueGradients& out) {
  if (ran_in_two_passes(job, out, [](const auto& pass, const auto& outputs) { run_at<kLevel>(pass, outputs); })) return;
  CPU_CAPABILITY::run_epilogue<math::Direction::kBackward>(out.x, out.bias, job.grad, job.forward.x, job.forward);
}

}  // namespace leanops::cpu
