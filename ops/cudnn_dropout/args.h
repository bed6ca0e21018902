#pragma once

#include <leanops/cudnn_dropout_state.h>

#include "ops/common/optional.h"

namespace leanops::ops::cudnn_dropout {

using State = c10::intrusive_ptr<CudnnDropoutState>;

/// cuDNN's forward, which only CUDA has. It gives the result, and the reserve space that holds the mask.
struct Forward {
  static constexpr const char* kOp = "cudnn_dropout";
  using Result = std::tuple<at::Tensor, at::Tensor>;

  at::Tensor x;
  double p;

  void check() const;
  Result allocate() const;
  bool is_empty() const { return x.numel() == 0; }
};

struct SeededArgs : Forward {
  static constexpr const char* kSchema = "_cudnn_dropout_with_seed(Tensor x, float p, Tensor seed) -> (Tensor, Tensor)";

  at::Tensor seed;  // 0-dim int64, on the CPU

  auto fields() { return std::tie(x, p, seed); }
  void check() const;
};

struct StatefulArgs : Forward {
  static constexpr const char* kSchema =
      "_cudnn_dropout_with_state(Tensor x, float p, __torch__.torch.classes.leanops.CudnnDropoutState state) "
      "-> (Tensor, Tensor)";

  State state;

  auto fields() { return std::tie(x, p, state); }
};

/// Drops by a mask that is already drawn, which makes it its own gradient. For cuDNN `mask` is the reserve space, whose
/// bits follow the memory of a tensor with strides `stride`. On other devices it is a key.
struct ReplayArgs {
  static constexpr const char* kOp = Forward::kOp;
  static constexpr const char* kSchema =
      "_cudnn_dropout_replay(Tensor x, float p, Tensor mask, SymInt[]? stride) -> Tensor";
  using Result = at::Tensor;

  at::Tensor x;
  double p;
  at::Tensor mask;
  std::optional<std::vector<c10::SymInt>> stride;

  auto fields() { return std::tie(x, p, mask, stride); }
  void check() const;
  at::Tensor allocate() const;
  bool is_empty() const { return x.numel() == 0; }
  Result definition() const;
};

[[noreturn]] void refuse_transform();
[[noreturn]] void refuse_tangent();

}  // namespace leanops::ops::cudnn_dropout
