#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

/// A field with a getter and a chained setter. Unlike TORCH_ARG, the setter returns `Self`, so that chains pass
/// through inherited fields.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define LEANOPS_OPTION(Self, Type, name) \
 public:                                 \
  Self& name(Type value) {               \
    name##_ = std::move(value);          \
    return static_cast<Self&>(*this);    \
  }                                      \
  const Type& name() const noexcept {    \
    return name##_;                      \
  }                                      \
                                         \
 private:                                \
  Type name##_
// NOLINTEND(bugprone-macro-parentheses)

namespace leanops {

/// Marks x as a window of a larger tensor, whose mask it then shares. Both lists have one entry a dimension.
template <class Self>
class WindowOptions {
  LEANOPS_OPTION(Self, std::vector<int64_t>, global_size);
  LEANOPS_OPTION(Self, std::vector<int64_t>, global_offset);
};

/// Where the mask comes from: `key`, else a key drawn from `generator`, else from the default generator of x's device.
template <class Self>
class KeyOptions : public WindowOptions<Self> {
  LEANOPS_OPTION(Self, std::optional<at::Tensor>, key);
  LEANOPS_OPTION(Self, std::optional<at::Generator>, generator);
};

}  // namespace leanops
