#include "ops/common/keys.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randint.h>

#include <limits>

#include "ops/common/checks.h"
#include "ops/common/devices.h"
#include "ops/common/public_op.h"
#include "ops/common/python.h"
#include "ops/common/torch_internals.h"
#include "ops/cuda/generator.h"

namespace leanops {
namespace {

/// Whether a tensor made there now would have memory on a GPU of ours.
bool is_real_gpu(at::Device device) {
  return kWithCuda && device.is_cuda() && !internals::is_tracing();
}

void check_generator_is_restored(const char* op, const at::Generator& generator) {
  LEANOPS_CHECK_VALUE(
      !internals::is_inside_backward() || generator == at::globalContext().defaultGenerator(generator.device()), op,
      "generator cannot be used during backward: checkpointing does not restore it, so the ",
      "gradient would get another mask. Draw new_key(generator=...) outside, and pass it as key");
}

void check_not_captured([[maybe_unused]] const char* op, [[maybe_unused]] const char* name, at::Device device) {
  if constexpr (kWithCuda) {
    LEANOPS_CHECK_VALUE(!is_real_gpu(device) || !cuda::is_capturing(device), op, name, " is on the cpu during CUDA ",
                        "graph capture, so every replay would repeat one mask. Use one on ", device);
  }
}

at::Tensor draw(at::Device device, const std::optional<at::Generator>& generator) {
  if (!internals::is_fx_tracing() || generator) return random_words(device, generator);
  // A compiler would reorder randints, and repeat them in backward. _compat/keys.py keeps it from doing so to this op.
  static const auto op = find_op<at::Tensor(const at::Tensor&)>("leanops::_draw_key");
  return op.call(at::empty({2}, at::device(device).dtype(at::kLong)));
}

at::Tensor moved(const at::Tensor& key, at::Device device) {
  return key.device() == device ? key : key.to(at::device(device), /*non_blocking=*/true);
}

}  // namespace

bool reaches_kernel(const at::Tensor& x) {
  return has_kernels(x.device()) && !internals::is_wrapper(x) && !internals::is_tracing() &&
         !internals::is_transforming();
}

void check_key(const char* op, const at::Tensor& key, bool any_number) {
  check_supported(op, "key", key);
  LEANOPS_CHECK_TYPE(key.scalar_type() == at::kLong || key.scalar_type() == at::kUInt64, op,
                     "key must be int64 or uint64, but got ", dtype_name(key.scalar_type()));
  LEANOPS_CHECK_VALUE((any_number ? key.dim() >= 1 : key.dim() == 1) && key.sym_size(-1) == 2, op,
                      "key must have shape [2], but got ", key.sym_sizes());
}

void check_key_source(const char* op, at::Device device, const OptionalTensor& key,
                      const std::optional<at::Generator>& generator) {
  LEANOPS_CHECK_VALUE(!key || !generator, op, "give a key or a generator, but got both");
  LEANOPS_CHECK_VALUE(!generator || generator->device().is_cpu() || generator->device().type() == device.type(), op,
                      "generator is on ", generator->device(), ", but the key is for ", device);
  if (!key) return;
  check_key(op, *key);
  LEANOPS_CHECK_VALUE(key->is_cpu() || key->device() == device, op, "key is on ", key->device(), ", but x is on ",
                      device);
}

at::Tensor random_words(at::Device device, const std::optional<at::Generator>& generator) {
  if (device.is_cuda() && !internals::is_tracing()) python::start_cuda();
  if constexpr (kWithCuda) {
    if (is_real_gpu(device)) cuda::settle_capture(device);
  }
  // Only the overload that takes a generator gives eager's numbers under Inductor.
  using Limits = std::numeric_limits<int64_t>;
  return at::randint(Limits::min(), Limits::max(), {2}, generator, at::device(device).dtype(at::kLong));
}

at::Tensor draw_key(const char* op, at::Device device, const std::optional<at::Generator>& generator) {
  if (!generator) return draw(device, generator);
  check_key_source(op, device, std::nullopt, generator);
  check_generator_is_restored(op, *generator);
  if (!generator->device().is_cpu()) return draw(device, generator);
  check_not_captured(op, "generator", device);
  return moved(draw(at::kCPU, generator), device);
}

at::Tensor key_beside(const at::Tensor& x, const at::Tensor& key) {
  return reaches_kernel(x) ? key : moved(key, x.device());
}

at::Tensor key_for(const char* op, const at::Tensor& x, const OptionalTensor& key,
                   const std::optional<at::Generator>& generator) {
  if (generator) check_generator_is_restored(op, *generator);
  if (key ? key->is_cpu() : generator && generator->device().is_cpu()) {
    if (reaches_kernel(x)) check_not_captured(op, key ? "key" : "generator", x.device());
    return key_beside(x, key ? *key : draw(at::kCPU, generator));
  }
  if (key) return *key;
  if constexpr (kWithCuda) {
    // Launching randint would take as long as a small dropout. A graph's generator, though, lives on the device.
    if (x.is_cuda() && reaches_kernel(x) && !cuda::is_capturing(x.device())) {
      return host_key(cuda::draw_on_host(x.device(), generator));
    }
  }
  return draw(x.device(), generator);
}

at::Tensor host_key(math::Key key) {
  at::Tensor tensor = internals::empty_on_host(2, at::kLong);
  *static_cast<math::Key*>(tensor.mutable_data_ptr()) = key;
  return tensor;
}

}  // namespace leanops
