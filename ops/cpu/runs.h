#pragma once

#include "ops/cpu/operands.h"

namespace leanops::cpu::CPU_CAPABILITY {

/// An input whose kernel works out the offsets itself: what Target is for an output.
class Runs {
 public:
  explicit Runs(const at::Tensor& tensor) : data_(tensor.const_data_ptr()), dtype_(tensor.scalar_type()) {}

  template <class T>
  void read(int64_t offset, T* values, int64_t count) const {
    with_dtype(dtype_,
               [&](auto type) { convert(values, static_cast<const decltype(type)*>(data_) + offset, 1, count); });
  }

 private:
  const void* data_;
  at::ScalarType dtype_;
};

}  // namespace leanops::cpu::CPU_CAPABILITY
