#pragma once

// Which positions of a padded batch are real, and the tables that move them to packed rows and back.

#include "ops/common/optional.h"

namespace leanops::ops::packing {

/// An attention's masks, which broadcast to [batch, heads, queries, keys].
struct Visibility {
  OptionalTensor mask, padding;  // as in attention's `Operands`
  bool is_causal = false;
  bool has_fill = false;  // whether a bool mask gives a hidden key a finite score
  bool is_self = true;    // whether the queries are the keys
};

/// For each sequence, its first real position and the one after its last: int64 [batch, 2] on the CPU. The rest is
/// what the masks hide from every query. This waits for the device.
at::Tensor real_spans(const Visibility& visibility, int64_t batch, int64_t length);

/// All are int32. A *filler* is a padded position that is packed only to round the count of rows up.
struct Packing {
  at::Tensor padded_rows;      // [1, rows]: where each lies in the padded tensor, or -1 for a filler
  at::Tensor packed_rows;      // the padded tensor's first two dimensions: the inverse, with -1 for all padding
  at::Tensor offsets, starts;  // as in attention's `Sequences`

  static Packing of(const at::Tensor& spans, int64_t length, bool batch_first, at::Device device);

  /// Whether enough rows go to pay for moving the others.
  bool is_worthwhile() const;
};

}  // namespace leanops::ops::packing
