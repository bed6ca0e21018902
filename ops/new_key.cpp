#include "ops/new_key.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randint.h>
#include <leanops/new_key.h>

#include <limits>

#include "ops/backend.h"
#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/tracing.h"

namespace leanops {
namespace {

constexpr int64_t kLowest = std::numeric_limits<int64_t>::min(), kHighest = std::numeric_limits<int64_t>::max();

/// The device's Backend, if a call on x reaches it directly and no tracer or transform is watching.
const Backend* eager_backend(const at::Tensor& x) {
  const bool watched = at::isTensorSubclassLike(x) ||
                       c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
  return watched ? nullptr : backend_of(x.device());
}

void check_generator_serves(const char* op, const at::Generator& generator, at::Device device) {
  LEANOPS_CHECK_VALUE(generator.device().is_cpu() || generator.device().type() == device.type(), op, "generator is on ",
                      generator.device(), ", but the key is for ", device);
}

void check_generator_is_restored(const char* op, const at::Generator& generator) {
  LEANOPS_CHECK_VALUE(!is_inside_backward() || generator == at::globalContext().defaultGenerator(generator.device()),
                      op, "generator cannot be used during backward: checkpointing does not restore it, so the ",
                      "gradient would get another mask. Draw new_key(generator=...) outside, and pass it as key");
}

void check_not_captured(const char* op, const char* name, const Backend* backend, at::Device device) {
  LEANOPS_CHECK_VALUE(!backend || !backend->is_capturing(device), op, name, " is on the cpu during CUDA graph ",
                      "capture, so every replay would repeat one mask. Use one on ", device);
}

at::Tensor random_words(at::Device device, const std::optional<at::Generator>& generator) {
  // Only the overload that takes a generator gives eager's numbers under Inductor.
  return at::randint(kLowest, kHighest, {2}, generator, at::device(device).dtype(at::kLong));
}

/// Draws on the device of `after`, and reads nothing from it.
at::Tensor draw_after(const at::Tensor& after) {
  return random_words(after.device(), std::nullopt);
}

at::Tensor draw(at::Device device, const std::optional<at::Generator>& generator) {
  if (!is_fx_tracing() || generator) return random_words(device, generator);
  // A compiler would reorder randints, and repeat them in backward. _compat/keys.py keeps it from doing so to this op.
  static const auto op = find_op<decltype(draw_after)>("leanops::_draw_key");
  return op.call(at::empty({2}, at::device(device).dtype(at::kLong)));
}

at::Tensor moved(const at::Tensor& key, at::Device device) {
  return key.device() == device ? key : key.to(at::device(device), /*non_blocking=*/true);
}

at::Tensor host_tensor(math::Key key) {
  at::Tensor tensor = at::detail::empty_cpu({2}, at::kLong);
  *static_cast<math::Key*>(tensor.mutable_data_ptr()) = key;
  return tensor;
}

at::Tensor public_new_key(std::optional<at::Device> device, const std::optional<at::Generator>& generator) {
  constexpr const char* op = "new_key";
  if (!generator) return draw(device.value_or(at::kCPU), generator);
  const at::Device target = device.value_or(generator->device());
  check_generator_serves(op, *generator, target);
  check_generator_is_restored(op, *generator);
  if (!generator->device().is_cpu()) return draw(target, generator);
  check_not_captured(op, "generator", backend_of(target), target);
  return moved(draw(at::kCPU, generator), target);
}

}  // namespace

void check_key(const char* op, const at::Tensor& key) {
  check_served(op, "key", key);
  LEANOPS_CHECK_TYPE(key.scalar_type() == at::kLong || key.scalar_type() == at::kUInt64, op,
                     "key must be int64 or uint64, but got ", dtype_name(key.scalar_type()));
  LEANOPS_CHECK_VALUE(key.dim() == 1 && key.sym_size(0) == 2, op, "key must have shape [2], but got ", key.sym_sizes());
}

void check_key_source(const char* op, const at::Tensor& x, const OptionalTensor& key,
                      const std::optional<at::Generator>& generator) {
  LEANOPS_CHECK_VALUE(!key || !generator, op, "give a key or a generator, but got both");
  if (generator) check_generator_serves(op, *generator, x.device());
  if (!key) return;
  check_key(op, *key);
  if (!key->is_cpu()) check_same_device(op, "key", *key, x);
}

at::Tensor key_beside(const at::Tensor& x, const at::Tensor& key) {
  return eager_backend(x) ? key : moved(key, x.device());
}

at::Tensor key_for(const char* op, const at::Tensor& x, const OptionalTensor& key,
                   const std::optional<at::Generator>& generator) {
  const Backend* backend = eager_backend(x);
  if (generator) check_generator_is_restored(op, *generator);
  if (key ? key->is_cpu() : generator && generator->device().is_cpu()) {
    check_not_captured(op, key ? "key" : "generator", backend, x.device());
    return key_beside(x, key ? *key : draw(at::kCPU, generator));
  }
  if (key) return *key;
  // On a GPU, launching randint would take as long as a small dropout.
  const auto on_host = backend ? backend->draw_on_host(x.device(), generator) : std::nullopt;
  return on_host ? host_tensor(*on_host) : draw(x.device(), generator);
}

// Follows at::randint on CUDA: element i is the first 64 bits of subsequence i, folded into [kLowest, kHighest).
math::Key key_drawn_at(uint64_t seed, uint64_t philox_offset) {
  const auto word = [&](uint64_t i) {
    const auto [words] = math::philox({seed, philox_offset / 4}, i);
    const uint64_t bits = static_cast<uint64_t>(words[0]) << 32 | words[1];
    return bits % std::numeric_limits<uint64_t>::max() + static_cast<uint64_t>(kLowest);
  };
  return {word(0), word(1)};
}

at::Tensor new_key(std::optional<at::Device> device, const NewKeyOptions& options) {
  static const auto op = find_op<decltype(public_new_key)>("leanops::new_key");
  return op.call(device, options.generator());
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_random(library, "new_key(Device? device=None, *, Generator? generator=None) -> Tensor",
                TORCH_FN(public_new_key));
  // torch.jit.trace cannot record a custom op's Device, so it records the randint.
  library.impl("new_key", c10::DispatchKey::Tracer, torch::CppFunction::makeFallthrough());

  library.def("_draw_key(Tensor after) -> Tensor", {at::Tag::pt2_compliant_tag, at::Tag::nondeterministic_seeded});
  // vmap applies its randomness mode to the randint inside.
  using Key = c10::DispatchKey;
  for (const Key key : {Key::CompositeExplicitAutograd, Key::Meta, Key::FuncTorchVmapMode}) {
    library.impl("_draw_key", key, TORCH_FN(draw_after));
  }
}

}  // namespace leanops
