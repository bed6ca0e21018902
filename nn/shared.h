#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include <initializer_list>
#include <ostream>

#include "ops/common/checks.h"
#include "ops/common/torch_internals.h"

namespace leanops::nn {

/// A module tries its op on this when it is built: the op checks the options, and computes and draws nothing.
inline at::Tensor no_rows() {
  return at::empty({0, 1}, at::kFloat);
}

inline at::Tensor one_feature() {
  return at::ones({1}, at::kFloat);
}

template <class Options>
at::Tensor empty_vector(const char* module, const Options& options) {
  LEANOPS_CHECK_VALUE(options.features() >= 0, module, "features must be at least 0, but got ", options.features());
  const at::ScalarType dtype = options.dtype().value_or(at::get_default_dtype_as_scalartype());
  check_floating(module, "dtype", dtype);
  return at::empty({options.features()}, at::TensorOptions(dtype).device(options.device()));
}

inline void fill_defined(std::initializer_list<at::Tensor> parameters, double number) {
  const at::NoGradGuard no_grad;
  for (const at::Tensor& parameter : parameters) {
    if (parameter.defined()) parameter.fill_(number);
  }
}

inline std::optional<at::Generator> generator_for(bool portable) {
  return portable ? std::optional(internals::default_cpu_generator()) : std::nullopt;
}

inline const char* text_of(bool flag) {
  return flag ? "true" : "false";
}

template <class Options>
void print_mask(std::ostream& stream, const Options& options) {
  stream << "p=" << options.p() << (options.portable() ? ", portable=true" : "");
}

}  // namespace leanops::nn
