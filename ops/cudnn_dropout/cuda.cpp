#include <c10/cuda/CUDAGuard.h>

#include "ops/common/private_op.h"
#include "ops/cudnn_dropout/args.h"
#include "ops/cudnn_dropout/state.h"
#include "ops/cudnn_dropout/state_class.h"
#include "ops/vendor/cudnn_dropout.h"
#include "ops/vendor/cudnn_generators.h"

namespace leanops::ops::cudnn_dropout {
namespace {

void forward_on_cuda(const Forward& args, vendor::DropoutState& state, const Forward::Result& out) {
  const c10::cuda::CUDAGuard guard(args.x.device());
  vendor::cudnn_dropout_forward(args.x, args.p, std::get<0>(out), std::get<1>(out),
                                [&](const auto& draw) { state.draw(args.x.device(), vendor::make_generators, draw); });
}

void stateful_on_cuda(const StatefulArgs& args, const Forward::Result& out) {
  forward_on_cuda(args, vendor::DropoutState::of(*args.state), out);
}

void seeded_on_cuda(const SeededArgs& args, const Forward::Result& out) {
  CudnnDropoutState state(args.seed.item<int64_t>());
  forward_on_cuda(args, vendor::DropoutState::of(state), out);
}

void replay_on_cuda(const ReplayArgs& args, const at::Tensor& y) {
  const c10::cuda::CUDAGuard guard(args.x.device());
  vendor::cudnn_dropout_replay(args.x, args.p, y, args.mask.contiguous());
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, CUDA, library) {
  state_class();
  implement<StatefulArgs, stateful_on_cuda>(library);
  implement<SeededArgs, seeded_on_cuda>(library);
  implement<ReplayArgs, replay_on_cuda>(library);
}

}  // namespace leanops::ops::cudnn_dropout
