#pragma once

#include "ops/common/mask.h"

namespace leanops::ops::dropout_mask {

/// `key` is [..., 2], and the result has its leading dimensions before `size`: that is all that vmap needs.
struct Args {
  static constexpr const char* kOp = "dropout_mask";
  static constexpr const char* kSchema =
      "_dropout_mask(Tensor key, SymInt[] size, float p, SymInt[] index_map, Tensor? mask_rows=None) -> Tensor";
  using Result = at::Tensor;

  at::Tensor key;
  std::vector<c10::SymInt> size;
  double p;
  std::vector<c10::SymInt> index_map;
  OptionalTensor rows{};

  auto fields() { return std::tie(key, size, p, index_map, rows); }
  void check() const;
  at::Tensor allocate() const;
  bool is_empty() const { return key.numel() == 0 || std::count(size.begin(), size.end(), 0) > 0; }
  Result definition() const;

  int64_t keys() const { return key.numel() / 2; }
  at::IntArrayRef sizes() const { return C10_AS_INTARRAYREF_SLOW(size); }
  Mask mask() const { return {key.contiguous(), p, index_map, rows}; }
};

}  // namespace leanops::ops::dropout_mask
