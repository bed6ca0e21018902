#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace leanops::ops::value {

/// The most dimensions that torch can sum over, and so the most that a value or its batch may have.
constexpr size_t kMaxDims = 64;

struct Args {
  static constexpr const char* kOp = "value";
  static constexpr const char* kSchema = "_value(Tensor data, SymInt[] batch_shape, int dtype_id) -> Tensor";
  using Result = at::Tensor;

  at::Tensor data;
  std::vector<c10::SymInt> batch_shape;
  int64_t dtype_id;

  auto fields() { return std::tie(data, batch_shape, dtype_id); }
  void check() const;
  at::Tensor allocate() const;
  bool is_empty() const { return data.numel() == 0 || std::count(batch_shape.begin(), batch_shape.end(), 0) > 0; }
  Result definition() const;

  at::ScalarType dtype() const { return static_cast<at::ScalarType>(dtype_id); }
  /// A view of the result. Converting before repeating leaves the large pass a bare copy.
  at::Tensor repeated() const;
};

}  // namespace leanops::ops::value
