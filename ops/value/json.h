#pragma once

// The JSON form of nn::Value, for C++ and Python alike. docs/api.md specifies it.

#include <ATen/core/Tensor.h>

#include <string>
#include <tuple>

namespace leanops {

/// Writes `data`, which may be on any device, so that `value_from_json` gives the same numbers back.
std::string value_to_json(const at::Tensor& data, bool frozen);

/// Returns (data, frozen), with data on the CPU. Throws ValueError for text that is not a value.
std::tuple<at::Tensor, bool> value_from_json(const std::string& text);

}  // namespace leanops
