#pragma once

#include "ops/common/mask.h"
#include "ops/scaled_dot_product_attention/operands.h"

namespace leanops::ops::attention {

/// A call as its author wrote it, before any key is drawn.
struct Request {
  Operands operands;
  double dropout_p;
  bool is_causal;
  std::optional<double> scale;
  bool enable_gqa;
  const OptionalTensor& dropout_key;
  const std::optional<at::Generator>& generator;
  Window window;
  /// Whether the tiled GPU kernel is wanted even where nothing is dropped.
  bool prefers_tiled = false;
  bool avoids_torch = false;
};

/// Checks the call, and runs it on torch's function or on our private op.
at::Tensor answer(const Request& request);

}  // namespace leanops::ops::attention
