#pragma once

#include "ops/common/optional.h"
#include "ops/dequantize/format.h"

namespace leanops::ops::dequantize {

/// A matrix from its `FourBitWeights`. Only the bytes of `packed` count, whatever its dtype and shape.
struct Args {
  static constexpr const char* kOp = "linear_4bit";
  static constexpr const char* kSchema =
      "_dequantize_4bit(Tensor packed, Tensor levels, Tensor scales, Tensor? scale_levels, Tensor? group_scales, "
      "Tensor? scale_offset, SymInt[] size, int block_size, int dtype_id) -> Tensor";
  using Result = at::Tensor;

  at::Tensor packed, levels, scales;
  OptionalTensor scale_levels, group_scales, scale_offset;
  std::vector<c10::SymInt> size;
  int64_t block_size, dtype_id;

  auto fields() {
    return std::tie(packed, levels, scales, scale_levels, group_scales, scale_offset, size, block_size, dtype_id);
  }
  void check() const;
  at::Tensor allocate() const;
  bool is_empty() const { return count() == 0; }
  Result definition() const;

  int64_t count() const { return size[0].expect_int() * size[1].expect_int(); }
  math::FourBitWeights weights() const;
};

}  // namespace leanops::ops::dequantize
