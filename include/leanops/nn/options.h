#pragma once

#include <leanops/options.h>

namespace leanops::nn {

/// Where a module's parameters start, and in which dtype.
template <class Self>
class ParameterOptions {
  LEANOPS_OPTION(Self, std::optional<at::Device>, device);
  LEANOPS_OPTION(Self, std::optional<at::ScalarType>, dtype);
};

}  // namespace leanops::nn
