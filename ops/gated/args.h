#pragma once

#include "ops/common/epilogue.h"

namespace leanops::ops::gated {

struct Args {
  static constexpr const char* kOp = "gated";
  static constexpr const char* kSchema =
      "_gated(Tensor gate, Tensor up, Tensor? key, float p, SymInt[] index_map, int activation, Tensor? "
      "mask_rows=None) -> Tensor";
  using Result = at::Tensor;

  at::Tensor gate, up;
  Mask mask;
  int64_t activation;

  auto fields() { return std::tie(gate, up, mask.key, mask.p, mask.index_map, activation, mask.rows); }
  void check() const;
  at::Tensor allocate() const { return at::empty_like(gate, dtype()); }
  bool is_empty() const { return gate.numel() == 0; }
  Result definition() const;

  at::ScalarType dtype() const { return c10::promoteTypes(gate.scalar_type(), up.scalar_type()); }
};

/// An undefined gradient is not wanted.
struct Gradients {
  at::Tensor gate, up;

  std::vector<at::Tensor> result() const { return only_defined({gate, up}); }
};

struct BackwardArgs {
  static constexpr const char* kOp = Args::kOp;
  static constexpr const char* kSchema =
      "_gated_backward(Tensor grad, Tensor gate, Tensor up, Tensor? key, float p, SymInt[] index_map, int activation, "
      "ScalarType? gate_dtype, ScalarType? up_dtype, Tensor? mask_rows=None) -> Tensor[]";
  using Result = std::vector<at::Tensor>;

  at::Tensor grad, gate, up;
  Mask mask;
  int64_t activation;
  GradDtype gate_dtype, up_dtype;

  auto fields() {
    return std::tie(grad, gate, up, mask.key, mask.p, mask.index_map, activation, gate_dtype, up_dtype, mask.rows);
  }
  void check() const;
  Gradients allocate() const { return {gradient_like(gate, gate_dtype), gradient_like(up, up_dtype)}; }
  bool is_empty() const { return gate.numel() == 0 || (!gate_dtype && !up_dtype); }
  Result definition() const;
};

/// Views of the two halves of a last dimension.
struct Halves {
  Halves(const at::Tensor& whole, bool gate_first);

  at::Tensor gate, up;
};

/// The one gradient of a tensor whose halves were gate and up. It is row-major.
struct HalvesBackwardArgs {
  static constexpr const char* kOp = Args::kOp;
  static constexpr const char* kSchema =
      "_gated_halves_backward(Tensor grad, Tensor x, bool gate_first, Tensor? key, float p, SymInt[] index_map, "
      "int activation, Tensor? mask_rows=None) -> Tensor";
  using Result = at::Tensor;

  at::Tensor grad, x;
  bool gate_first;
  Mask mask;
  int64_t activation;

  auto fields() { return std::tie(grad, x, gate_first, mask.key, mask.p, mask.index_map, activation, mask.rows); }
  void check() const;
  at::Tensor allocate() const { return at::empty_symint(x.sym_sizes(), x.options()); }
  bool is_empty() const { return x.numel() == 0; }
  Result definition() const;
};

/// Checks that x has two halves, and returns their shape.
c10::SymDimVector checked_half_size(const at::Tensor& x);

}  // namespace leanops::ops::gated
