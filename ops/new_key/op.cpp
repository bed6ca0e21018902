#include <leanops/new_key.h>

#include "ops/common/keys.h"
#include "ops/common/public_op.h"

namespace leanops::ops::new_key {
namespace {

at::Tensor public_op(std::optional<at::Device> device, const std::optional<at::Generator>& generator) {
  return draw_key("new_key", device.value_or(generator ? generator->device() : at::kCPU), generator);
}

/// Draws on the device of `after`, and reads nothing from it.
at::Tensor draw_after(const at::Tensor& after) {
  return random_words(after.device(), std::nullopt);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_random(library, "new_key(Device? device=None, *, Generator? generator=None) -> Tensor", TORCH_FN(public_op));
  // torch.jit.trace cannot record a custom op's Device, so it records the randint.
  library.impl("new_key", c10::DispatchKey::Tracer, torch::CppFunction::makeFallthrough());

  library.def("_draw_key(Tensor after) -> Tensor", {at::Tag::pt2_compliant_tag, at::Tag::nondeterministic_seeded});
  // vmap applies its randomness mode to the randint inside.
  using Key = c10::DispatchKey;
  for (const Key key : {Key::CompositeExplicitAutograd, Key::Meta, Key::FuncTorchVmapMode}) {
    library.impl("_draw_key", key, TORCH_FN(draw_after));
  }
}

}  // namespace leanops::ops::new_key

at::Tensor leanops::new_key(std::optional<at::Device> device, const NewKeyOptions& options) {
  static const auto op = find_op<decltype(ops::new_key::public_op)>("leanops::new_key");
  return op.call(device, options.generator());
}
