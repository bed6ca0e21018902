#include "ops/plan/replay.h"

#include <c10/util/env.h>

#include "ops/common/devices.h"
#include "ops/common/private_op.h"
#include "ops/cuda/generator.h"

namespace leanops::ops::plan {
namespace {

constexpr uintptr_t kVectorBytes = 16;

bool is_key_on_host(const at::Tensor& tensor) {
  const bool has_words = tensor.scalar_type() == at::kLong || tensor.scalar_type() == at::kUInt64;
  return tensor.is_cpu() && has_words && tensor.dim() == 1 && tensor.size(0) == 2 && tensor.is_contiguous();
}

/// A pass that is not replayed says what is wrong with any other.
bool is_readable(const at::Tensor& tensor) {
  return is_kernel_readable(tensor) && tensor.numel() > 0 && tensor.storage().data() != nullptr &&
         internals::bytes_reached(tensor) <= tensor.storage().nbytes();
}

}  // namespace

std::optional<Signature> Signature::of(at::TensorList inputs) {
  const auto* on_gpu =
      std::find_if(inputs.begin(), inputs.end(), [](const auto& x) { return x.defined() && x.is_cuda(); });
  if (on_gpu == inputs.end() || internals::is_watched() || c10::utils::get_env("LEANOPS_REPLAY") == "0")
    return std::nullopt;
  std::optional<Signature> signature(std::in_place);
  const at::Device device = signature->device = on_gpu->device();
  auto& words = signature->words;
  words.append({device.index(), c10::GradMode::is_enabled(), internals::gpu_settings()});
  for (const at::Tensor& input : inputs) {
    // Autograd tells tensors apart by identity.
    const auto* first = std::find_if(inputs.begin(), &input, [&](const auto& other) { return other.is_same(input); });
    words.push_back(input.defined() ? first - inputs.begin() : -1);
    if (!input.defined() || first != &input) continue;
    if (!is_readable(input) || !(input.device() == device || is_key_on_host(input))) return std::nullopt;
    const auto misalignment = static_cast<int64_t>(reinterpret_cast<uintptr_t>(input.const_data_ptr()) % kVectorBytes);
    const auto dtype = static_cast<int64_t>(input.scalar_type());
    words.push_back(input.dim() << 16 | dtype << 8 | misalignment << 2 | input.is_cpu() << 1 | input.requires_grad());
    words.append(input.sizes().begin(), input.sizes().end());
    words.append(input.strides().begin(), input.strides().end());
  }
  if constexpr (kWithCuda) {
    if (cuda::is_capturing(device)) return std::nullopt;
  }
  return signature;
}

}  // namespace leanops::ops::plan
