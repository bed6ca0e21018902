#pragma once

// A private op's arguments are one struct, whose `fields()` ties them in the order of its schema. That is all it takes
// to call the op, to register a kernel for it, and to save it for backward.

#include <tuple>
#include <type_traits>

#include "ops/common/optional.h"

namespace leanops {

template <class Field>
constexpr bool kIsTensor = std::is_same_v<Field, at::Tensor> || std::is_same_v<Field, OptionalTensor>;

/// Calls `body(values...)` with every field.
template <class Args, class Body>
decltype(auto) with_fields(const Args& args, const Body& body) {
  return std::apply([&](const auto&... fields) -> decltype(auto) { return body(fields...); },
                    const_cast<Args&>(args).fields());
}

/// Calls `body(field, position)` on each. They may be written unless `args` is const.
template <class Args, class Body>
void for_each_field(Args& args, const Body& body) {
  size_t position = 0;
  const auto each = [&](auto&... fields) { (body(fields, position++), ...); };
  if constexpr (std::is_const_v<Args>) {
    with_fields(args, each);
  } else {
    std::apply(each, args.fields());
  }
}

/// Calls `body(tensor, position)` on each field that can hold a tensor, and on each entry of a list of them. A missing
/// one is undefined.
template <class Args, class Body>
void for_each_tensor(const Args& args, const Body& body) {
  for_each_field(args, [&](const auto& field, [[maybe_unused]] size_t position) {
    using Field = std::decay_t<decltype(field)>;
    if constexpr (kIsTensor<Field>) {
      body(or_undefined(field), position);
    } else if constexpr (std::is_same_v<Field, Tensors>) {
      for (const at::Tensor& tensor : field) body(tensor, position);
    }
  });
}

template <class Args, class Predicate>
bool any_tensor(const Args& args, const Predicate& predicate) {
  bool any = false;
  for_each_tensor(args,
                  [&](const at::Tensor& tensor, size_t) { any = any || (tensor.defined() && predicate(tensor)); });
  return any;
}

/// Makes every tensor contiguous, for a kernel that takes no strides.
template <class Args>
Args with_contiguous_tensors(Args args) {
  for_each_field(args, [](auto& field, size_t /*position*/) {
    if constexpr (kIsTensor<std::decay_t<decltype(field)>>) {
      const at::Tensor& tensor = or_undefined(field);
      if (tensor.defined() && !tensor.is_contiguous()) field = tensor.contiguous();
    }
  });
  return args;
}

}  // namespace leanops
