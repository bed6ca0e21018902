#include "ops/cudnn_dropout/state.h"

#include <utility>

#include "ops/common/checks.h"
#include "ops/common/keys.h"

namespace leanops {
namespace vendor {
namespace {

void resume(Generators& generators, const SavedState& saved) {
  if (saved.generators.size() == generators.bytes()) return generators.load(saved.generators);
  if (!saved.generators.empty()) {
    TORCH_WARN("leanops.CudnnDropoutState: the state comes from another kind of GPU (its generators take ",
               saved.generators.size(), " bytes, and those of ", generators.device(), " take ", generators.bytes(),
               "), so it is seeded again with ", saved.seed);
  }
  generators.seed(saved.seed);
}

}  // namespace

int64_t DropoutState::seed() const {
  const std::lock_guard lock(mutex_);
  return host_.seed;
}

size_t DropoutState::generator_bytes() const {
  const std::lock_guard lock(mutex_);
  return on_gpu_ ? on_gpu_->bytes() : host_.generators.size();
}

SavedState DropoutState::save() const {
  const std::lock_guard lock(mutex_);
  return save_locked();
}

SavedState DropoutState::save_locked() const {
  return on_gpu_ ? SavedState{host_.seed, host_.calls, on_gpu_->save()} : host_;
}

void DropoutState::load(SavedState saved) {
  const std::lock_guard lock(mutex_);
  if (on_gpu_) {
    resume(*on_gpu_, saved);
    saved.generators = std::vector<uint8_t>();
  }
  host_ = std::move(saved);
}

at::Tensor DropoutState::next_key() {
  const std::lock_guard lock(mutex_);
  return host_key({static_cast<uint64_t>(host_.seed), host_.calls++});
}

void DropoutState::draw(at::Device device, MakeGenerators make_generators, const Generators::Draw& draw) {
  const std::lock_guard lock(mutex_);
  if (!on_gpu_ || on_gpu_->device() != device) {
    LEANOPS_CHECK_VALUE(!on_gpu_ || !on_gpu_->captured(), "cudnn_dropout", "x is on ", device,
                        ", but a CUDA graph holds state on ", on_gpu_->device(), "; use one state for each GPU");
    std::unique_ptr<Generators> moved = make_generators(device);
    resume(*moved, save_locked());
    on_gpu_ = std::move(moved);
    host_.generators = std::vector<uint8_t>();
  }
  on_gpu_->draw(draw);
  ++host_.calls;
}

}  // namespace vendor

CudnnDropoutState::CudnnDropoutState(int64_t seed) : state_(std::make_unique<vendor::DropoutState>()) {
  manual_seed(seed);
}

CudnnDropoutState::~CudnnDropoutState() = default;

void CudnnDropoutState::manual_seed(int64_t seed) {
  state_->load({seed, 0, {}});
}

int64_t CudnnDropoutState::initial_seed() const {
  return state_->seed();
}

at::Tensor CudnnDropoutState::get_state() const {
  return encode_state(state_->save());
}

void CudnnDropoutState::set_state(const at::Tensor& saved) {
  state_->load(decode_state(saved));
}

int64_t CudnnDropoutState::state_bytes() const {
  return static_cast<int64_t>(state_->generator_bytes());
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): TorchScript calls it on an instance.
int64_t CudnnDropoutState::reserve_bytes(int64_t numel) const {
  LEANOPS_CHECK_VALUE(numel >= 0, "CudnnDropoutState", "numel must not be negative, but got ", numel);
  return static_cast<int64_t>(vendor::reserve_bytes(static_cast<uint64_t>(numel)));
}

}  // namespace leanops
