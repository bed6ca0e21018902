#pragma once

#include "ops/common/optional.h"

namespace leanops::ops::packing {

constexpr const char* kOp = "skip_padding";

/// Packs or unpacks. The first two dimensions of x number its rows, and `rows` takes their place in the result. An
/// entry that names no row gives zeros. With `inverse` for `rows`, the op is its own backward.
struct Args {
  static constexpr const char* kOp = packing::kOp;
  static constexpr const char* kSchema =
      "_take_rows(Tensor x, Tensor rows, Tensor inverse, bool checks_gradient) -> Tensor";
  using Result = at::Tensor;

  at::Tensor x, rows, inverse;
  bool checks_gradient;  // at those zeros

  auto fields() { return std::tie(x, rows, inverse, checks_gradient); }
  void check() const;
  at::Tensor allocate() const;
  bool is_empty() const { return rows.numel() == 0 || row_bytes() == 0; }
  Result definition() const;
  /// That of x, which it does not read.
  at::Tensor gradient(const at::Tensor& upstream) const;

  int64_t row_bytes() const { return c10::multiply_integers(x.sizes().slice(2)) * x.element_size(); }
};

}  // namespace leanops::ops::packing
