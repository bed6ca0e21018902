#include "ops/scaled_dot_product_attention/kernel_choice.h"

#include "ops/common/devices.h"
#include "ops/common/public_op.h"

namespace leanops::ops::attention {
namespace {

bool rules_out_torch(const DeviceFacts& device, const CallFacts& call) {
  if (call.excludes_torch) return true;
  // Where an operand is empty it may divide by zero, fail to broadcast, or give the mask no gradient. Its fused kernels
  // have no second derivative, and mistake a row that a huge finite bias hides. Its CPU kernel takes no DTensors.
  if (call.is_empty || call.is_decomposed || (device.is_cpu && call.is_distributed)) return true;
  // On the CPU it would store the mask. On a GPU it divides by 1 - p, and would give every shard the same mask.
  return call.dropout_p > 0 && (call.asks_for_our_mask || device.is_cpu || call.dropout_p == 1 || call.is_distributed);
}

/// For the converter, about a call that prefers our flash kernels and has at most one mask.
std::string kernel_name(bool is_cpu, bool has_flash_kernels, at::ScalarType dtype, int64_t width, int64_t value_width,
                        double dropout_p, bool is_decomposed) {
  constexpr const char* kNames[] = {"torch", "cpu", "flash", "blockwise", "math"};
  const CallFacts call{{dtype, width, value_width},
                       dropout_p,
                       /*asks_for_our_mask=*/false,
                       is_decomposed,
                       /*prefers_flash=*/true};
  return kNames[static_cast<size_t>(choose_kernel({is_cpu, has_flash_kernels}, call))];
}

bool has_flash_attention(at::Device device) {
  return DeviceFacts::of(device).has_flash_kernels;
}

}  // namespace

DeviceFacts DeviceFacts::of(at::Device device) {
  if constexpr (kWithCuda) {
    if (device.is_cuda()) return {false, flash_kernels_are_built(device)};
  }
  return {device.is_cpu(), false};
}

Kernel own_kernel(const DeviceFacts& device, const HeadFacts& heads) {
  if (device.is_cpu) return Kernel::kCpu;
  const auto fits = [](const c10::SymInt& width) { return width <= 128 && width % 8 == 0; };
  const bool is_16_bit = heads.dtype == at::kBFloat16 || heads.dtype == at::kHalf;
  return device.has_flash_kernels && is_16_bit && fits(heads.width) && fits(heads.value_width) ? Kernel::kFlash
                                                                                               : Kernel::kBlockwise;
}

Kernel choose_kernel(const DeviceFacts& device, const CallFacts& call) {
  const Kernel own = own_kernel(device, call.heads);
  if (rules_out_torch(device, call)) {
    // `sdpa_kernel` has no say over attention that the stock code writes out by hand.
    return own == Kernel::kFlash && call.backends.wants_math && !call.is_decomposed ? Kernel::kMath : own;
  }
  if (!call.backends.allows_ours) return Kernel::kTorch;
  if (call.has_sequences) return own == Kernel::kBlockwise ? Kernel::kTorch : own;
  // Torch's function would need the masks merged into one of the weights' size.
  if (call.has_mask_and_causal && (own != Kernel::kBlockwise || call.is_distributed)) return own;
  return own == Kernel::kFlash && (call.dropout_p > 0 || call.prefers_flash || call.has_two_masks) ? own
                                                                                                   : Kernel::kTorch;
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_query(library,
               "_attention_kernel(bool is_cpu, bool has_flash_kernels, ScalarType dtype, int width, int value_width, "
               "float dropout_p, bool is_decomposed) -> str",
               TORCH_FN(kernel_name));
  define_query(library, "_has_flash_attention(Device device) -> bool", TORCH_FN(has_flash_attention));
}

}  // namespace leanops::ops::attention
