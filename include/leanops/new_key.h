#pragma once

#include <leanops/export.h>
#include <leanops/options.h>

namespace leanops {

class NewKeyOptions {
  LEANOPS_OPTION(NewKeyOptions, std::optional<at::Generator>, generator);
};

/// Draws a key, int64[2]. The device defaults to the generator's, else to the CPU.
LEANOPS_API at::Tensor new_key(std::optional<at::Device> device = std::nullopt, const NewKeyOptions& options = {});

}  // namespace leanops
