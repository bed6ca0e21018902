#include <leanops/cudnn_dropout.h>
#include <leanops/nn/cudnn_dropout.h>

#include "nn/shared.h"

namespace leanops::nn {

CudnnDropoutImpl::CudnnDropoutImpl(CudnnDropoutOptions options) : options(options) {
  CudnnDropoutImpl::reset();
}

void CudnnDropoutImpl::reset() {
  check_probability("nn.CudnnDropout", options.p());
  // clone() calls this on a copy that still shares the original's state.
  if (const auto original = state) {
    state = c10::make_intrusive<CudnnDropoutState>(original->initial_seed());
    state->set_state(original->get_state());
  } else if (const auto seed = options.seed()) {
    state = c10::make_intrusive<CudnnDropoutState>(*seed);
  }
}

at::Tensor CudnnDropoutImpl::forward(const at::Tensor& x) {
  return cudnn_dropout(x, options.p(), is_training(), leanops::CudnnDropoutOptions().state(state));
}

// The state is no registered buffer, because to(dtype) would convert its bytes. Its saved form has its own version.
void CudnnDropoutImpl::save(torch::serialize::OutputArchive& archive) const {
  if (state) archive.write("state", state->get_state(), /*is_buffer=*/true);
}

void CudnnDropoutImpl::load(torch::serialize::InputArchive& archive) {
  at::Tensor saved;
  const bool has_state = archive.try_read("state", saved, /*is_buffer=*/true);
  LEANOPS_CHECK_VALUE(has_state == state.defined(), "nn.CudnnDropout", "the archive was saved ",
                      has_state ? "with" : "without", " a seed, but this module has ", has_state ? "none" : "one");
  if (has_state) state->set_state(saved.cpu());  // torch::load may have been told to put every tensor on a GPU.
}

void CudnnDropoutImpl::pretty_print(std::ostream& stream) const {
  stream << "leanops::nn::CudnnDropout(p=" << options.p();
  if (state) stream << ", seed=" << state->initial_seed();
  stream << ")";
}

}  // namespace leanops::nn
