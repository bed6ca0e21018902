#pragma once

#include "ops/common/mask.h"
#include "ops/scaled_dot_product_attention/kernel_choice.h"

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
  /// Whether our flash kernels are wanted even where nothing is dropped.
  bool prefers_flash = false;
  Masking masking{};
  /// Whether the call must not go to torch's function, which has no sliding window, and a dropout mask of its own.
  bool excludes_torch = false;
  const char* op = kOp;  // for errors about dropout

  bool asks_for_our_mask() const { return dropout_key || generator || window.global_size || window.global_offset; }

  /// Returns the facts that do not need query, key and value.
  CallFacts facts(const HeadFacts& heads) const {
    CallFacts facts{heads, dropout_p, asks_for_our_mask(), masking.is_decomposed, prefers_flash};
    facts.has_two_masks = operands.padding.has_value();
    facts.has_sequences = operands.sequences.are_given();
    facts.excludes_torch = excludes_torch;
    return facts;
  }
};

/// What is known of a call once it has been checked.
struct Choice {
  at::SymDimVector weights_shape;
  CallFacts facts;
  Kernel kernel;
};

Choice checked_choice(const Request& request);

/// The two masks as one, of a dtype and rank that torch's function takes.
OptionalTensor mask_for_torch(const Request& request);

/// Checks the call, and runs it on torch's function or on our private op.
at::Tensor answer(const Request& request);

}  // namespace leanops::ops::attention
