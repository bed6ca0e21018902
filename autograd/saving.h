#pragma once

// Keeps a struct with `fields()` in a Function's context, where hooks, checkpointing and compiled autograd all see it.

#include <torch/csrc/autograd/custom_function.h>

#include "ops/common/fields.h"
#include "ops/common/keys.h"

namespace leanops::autograd {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

inline std::string name_at(size_t position) {
  return {static_cast<char>('a' + position)};
}

/// A field that is zero or empty takes no entry.
template <class Field>
void save_field(AutogradContext* context, size_t position, const Field& field) {
  if (field != Field{}) context->saved_data.emplace(name_at(position), field);
}

template <class Field>
void restore_field(const c10::IValue& saved, Field& field) {
  field = saved.to<Field>();
}

inline void restore_field(const c10::IValue& saved, std::vector<c10::SymInt>& field) {
  field = saved.toSymIntVector();
}

inline void restore_field(const c10::IValue& saved, c10::IValue& field) {
  field = saved;
}

template <class Value>
void restore_field(const c10::IValue& saved, std::optional<Value>& field) {
  restore_field(saved, field.emplace());
}

template <class Saved>
void save(AutogradContext* context, const Saved& saved) {
  variable_list tensors;
  for_each_field(saved, [&](const auto& field, [[maybe_unused]] size_t position) {
    if constexpr (kIsTensor<std::decay_t<decltype(field)>>) {
      tensors.push_back(or_undefined(field));
    } else if constexpr (std::is_same_v<std::decay_t<decltype(field)>, Tensors>) {
      tensors.insert(tensors.end(), field.begin(), field.end());
      save_field(context, position, static_cast<int64_t>(field.size()));
    } else {
      save_field(context, position, field);
    }
  });
  context->save_for_backward(std::move(tensors));
}

template <class Saved, class = void>
constexpr bool kHasMask = false;

template <class Saved>
constexpr bool kHasMask<Saved, std::enable_if_t<std::is_same_v<decltype(Saved::mask), Mask>>> = true;

/// What `save` was given, with its mask's key placed for a private op on `grad`.
template <class Saved>
Saved restore(AutogradContext* context, const at::Tensor& grad) {
  Saved saved{};
  variable_list tensors = context->get_saved_variables();
  auto next = tensors.begin();
  for_each_field(saved, [&](auto& field, [[maybe_unused]] size_t position) {
    if constexpr (kIsTensor<std::decay_t<decltype(field)>>) {
      if (at::Tensor& tensor = *next++; tensor.defined()) field = std::move(tensor);
    } else if (const auto entry = context->saved_data.find(name_at(position)); entry != context->saved_data.end()) {
      if constexpr (std::is_same_v<std::decay_t<decltype(field)>, Tensors>) {
        for (int64_t count = entry->second.toInt(); count > 0; --count) field.push_back(std::move(*next++));
      } else {
        restore_field(entry->second, field);
      }
    }
  });
  if constexpr (kHasMask<Saved>) {
    if (saved.mask.key) saved.mask.key = key_beside(grad, *saved.mask.key);
  }
  return saved;
}

}  // namespace leanops::autograd
