#pragma once

#include "ops/common/epilogue.h"

namespace leanops::ops::dropout {

struct Args {
  static constexpr const char* kOp = "dropout";
  static constexpr const char* kSchema =
      "_dropout(Tensor x, Tensor? key, float p, SymInt[] index_map, Tensor? mask_rows=None) -> Tensor";
  using Result = at::Tensor;

  at::Tensor x;
  Mask mask;

  auto fields() { return std::tie(x, mask.key, mask.p, mask.index_map, mask.rows); }
  void check(const char* op = kOp) const;
  at::Tensor allocate() const { return at::empty_like(x); }
  bool is_empty() const { return x.numel() == 0; }
  Result definition() const;

  Epilogue job() const { return {x, {}, {}, mask}; }
};

/// A kernel writes only dense tensors, so `y` is x itself or else a stand-in for it.
struct Overwrite {
  at::Tensor x, y;

  void result() const {
    if (!y.is_same(x)) x.copy_(y);
  }
};

struct InPlaceArgs : Args {
  static constexpr const char* kOp = "dropout_";
  static constexpr const char* kSchema =
      "_dropout_(Tensor(a!) x, Tensor? key, float p, SymInt[] index_map, Tensor? mask_rows=None) -> ()";
  using Result = void;

  void check() const { Args::check(kOp); }
  Overwrite allocate() const { return {x, x.is_meta() || x.is_non_overlapping_and_dense() ? x : at::empty_like(x)}; }
  void definition() const { x.copy_(Args::definition()); }
};

}  // namespace leanops::ops::dropout
