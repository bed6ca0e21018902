#pragma once

// Sequences that are packed into one row of tokens. Query, key and value are then [1, heads, tokens, E], and all else
// keeps the coordinates of the padded batch, whose weights are [sequences, heads, max_q, max_k].

#include <tuple>

#include "ops/common/optional.h"

namespace leanops::ops::attention {

/// Users pass offsets only to this op, so errors about them name it.
constexpr const char* kVarlenOp = "varlen_attention";

/// Sequence b has the packed rows from offsets[b] to offsets[b + 1], and every row is in one. They stand at the
/// positions from starts[b] on, or from 0.
struct Packing {
  OptionalTensor offsets, starts;
};

struct Sequences {
  Packing queries, keys;
  std::optional<std::vector<c10::SymInt>> padded_lengths;  // max_q and max_k

  auto fields() { return std::tie(queries.offsets, keys.offsets, queries.starts, keys.starts, padded_lengths); }

  bool are_given() const { return queries.offsets || keys.offsets || queries.starts || keys.starts || padded_lengths; }
  c10::SymInt count() const { return or_undefined(queries.offsets).sym_size(0) - 1; }
  // NOLINTBEGIN(bugprone-unchecked-optional-access): `check` has seen them.
  const c10::SymInt& max_q() const { return padded_lengths->front(); }
  const c10::SymInt& max_k() const { return padded_lengths->back(); }
  // NOLINTEND(bugprone-unchecked-optional-access)

  /// Reads the offsets too, if that needs no wait for a device. Whatever uses them checks them again.
  void check(const at::Tensor& query, const at::Tensor& key) const;
};

/// Where a sequence lies: at the positions from `begin` to `end`, and in the packed rows from `first_row` on.
struct Extent {
  int64_t begin, end, first_row;

  int64_t length() const { return end - begin; }
  int64_t row_at(int64_t position) const { return first_row + position - begin; }
};

/// The extents of the sequences' queries and keys.
struct Extents {
  /// Reads offsets that are on the CPU, and refuses bad ones.
  Extents(const Sequences& sequences, const at::Tensor& query, const at::Tensor& key);

  std::vector<Extent> queries, keys;
};

/// Moves rows between their packed and padded places, in ATen calls that do not wait for the device.
class RowPlaces {
 public:
  RowPlaces(const Packing& packing, const c10::SymInt& tokens, c10::SymInt padded_length);

  /// From [1, heads, tokens, E] to [sequences, heads, length, E], with zeros for padding.
  at::Tensor padded(const at::Tensor& packed) const;
  /// The other way. An undefined tensor stays so.
  at::Tensor packed(const at::Tensor& padded) const;
  /// A bool mask [sequences, 1, 1, length] of the positions that are no padding.
  at::Tensor real_positions() const;

 private:
  c10::SymInt sequences_, length_;
  at::Tensor places_;  // of each packed row, among those of the padded batch
};

}  // namespace leanops::ops::attention
