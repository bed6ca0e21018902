// Bad offsets must stop a release build too.
#undef NDEBUG
#include <cassert>

#include "ops/scaled_dot_product_attention/cuda/head.cuh"

namespace leanops::cuda::attention {
namespace {

constexpr int kCheckThreads = 256;

__global__ void __launch_bounds__(kCheckThreads) check_offsets_kernel(const __grid_constant__ Problem problem) {
  const int sequence = blockIdx.x * kCheckThreads + threadIdx.x;
  if (sequence < problem.leading[1] && !Head(problem, {{0, sequence, 0}}, /*is_packed=*/true).has_good_offsets)
    assert(!"leanops.varlen_attention: cu_seqlens must rise from 0 to the tokens, in steps of at most max_q or max_k");
}

}  // namespace

void launch_check_offsets(const Problem& problem, const Launch& launch) {
  check_offsets_kernel<<<divide_up(problem.leading[1], kCheckThreads), kCheckThreads, 0, launch.stream>>>(problem);
}

}  // namespace leanops::cuda::attention
