#pragma once

// What the autograd Functions share. A Function has no forward AD and torch.func refuses it, so those take an op's
// plain definition, as do derivatives of a backward op.

#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/library.h>

#include "ops/new_key.h"
#include "ops/outputs.h"

namespace leanops::autograd {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

template <class Argument>
constexpr bool kIsTensor = std::is_same_v<Argument, at::Tensor> || std::is_same_v<Argument, OptionalTensor>;

template <class Argument>
bool has_tangent(const Argument& argument) {
  if constexpr (kIsTensor<Argument>) return torch::autograd::isFwGradDefined(argument);
  return false;
}

template <class Argument>
bool needs_gradient(const Argument& argument) {
  if constexpr (kIsTensor<Argument>) return torch::autograd::compute_requires_grad(argument);
  return false;
}

template <class Keyed, class... Arguments>
auto below_autograd(Keyed keyed, const Arguments&... arguments) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return keyed(arguments...);
}

template <auto kKeyed, auto kPlain, auto kRecorded, class Result, class... Arguments>
void differentiate_as(torch::Library& library, const char* name, Result (* /*signature*/)(Arguments...)) {
  library.impl(name, c10::DispatchKey::Autograd, [](Arguments... arguments) -> Result {
    if ((has_tangent(arguments) || ...)) return kPlain(arguments...);
    if ((needs_gradient(arguments) || ...)) return kRecorded(arguments...);
    return below_autograd(kKeyed, arguments...);
  });
  library.impl(name, c10::DispatchKey::FuncTorchDynamicLayerFrontMode, kPlain);
  // The older vmap, behind `is_grads_batched` and `jacobian(vectorize=True)`.
  library.impl(name, c10::DispatchKey::Batched, kPlain);
}

/// Registers a private op's derivatives. `kRecorded` serves calls that need a gradient, by applying the op's Function.
template <auto kKeyed, auto kPlain, auto kRecorded = kPlain>
void differentiate(torch::Library& library, const char* name) {
  differentiate_as<kKeyed, kPlain, kRecorded>(library, name, kKeyed);
}

/// Saves the tensors, and the mask as its key.
inline void save(AutogradContext* context, variable_list tensors, const Mask& mask) {
  tensors.push_back(or_undefined(mask.key));
  context->save_for_backward(std::move(tensors));
  if (mask.drops()) context->saved_data["p"] = mask.p;
  if (!mask.index_map.empty()) context->saved_data["index_map"] = c10::SymIntArrayRef(mask.index_map);
}

inline Mask saved_mask(AutogradContext* context, const variable_list& saved, const at::Tensor& grad) {
  if (!saved.back().defined()) return {};
  Mask mask{key_beside(grad, saved.back()), context->saved_data["p"].toDouble(), {}};
  const auto index_map = context->saved_data.find("index_map");
  if (index_map != context->saved_data.end()) mask.index_map = index_map->second.toSymIntVector();
  return mask;
}

/// Notes the dtype of each of a Function's tensor arguments, in order.
inline void save_dtypes(AutogradContext* context, std::initializer_list<OptionalTensor> inputs) {
  std::vector<int64_t> dtypes;
  for (const OptionalTensor& input : inputs) dtypes.push_back(input ? static_cast<int64_t>(input->scalar_type()) : -1);
  context->saved_data["dtypes"] = std::move(dtypes);
}

/// For each of those arguments, its dtype if this backward pass needs its gradient.
template <size_t kInputs>
std::array<WantedAs, kInputs> wanted_gradients(AutogradContext* context) {
  const c10::List<int64_t> dtypes = context->saved_data["dtypes"].toIntList();
  std::array<WantedAs, kInputs> wanted;
  // Autograd numbers only the tensors that were given.
  for (size_t input = 0, edge = 0; input < kInputs; ++input) {
    const int64_t dtype = dtypes[input];
    if (dtype >= 0 && context->needs_input_grad(edge++)) wanted[input] = static_cast<at::ScalarType>(dtype);
  }
  return wanted;
}

}  // namespace leanops::autograd
