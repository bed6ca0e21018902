#pragma once

// Self-attention on one projection that holds query, key and value side by side. Backward writes the three gradients
// into one tensor. RoPE rotates query and key where they lie, so backward saves no second copy of them.

#include <array>

#include "ops/rotary/normed.h"
#include "ops/scaled_dot_product_attention/args.h"

namespace leanops::ops::attention {

constexpr int64_t kParts = 3;  // query, key and value

/// How rows of `[length, batch, features]`, or batch first, or with no batch, hold the heads of each of their parts.
struct HeadLayout {
  int64_t heads;
  bool batch_first;
  int64_t key_heads = heads;  // and value's

  c10::SymInt batch_of(const at::Tensor& rows) const { return rows.dim() == 3 ? rows.sym_size(!batch_first) : 1; }
  c10::SymInt length_of(const at::Tensor& rows) const { return rows.sym_size(rows.dim() == 3 && batch_first); }

  /// The heads in rows of one part (query), of two (key and value), or of all three.
  int64_t heads_in(int64_t parts) const { return (parts % 2 * heads) + (parts / 2 * 2 * key_heads); }

  /// Views of `[batch, heads, length, width]`.
  std::vector<at::Tensor> split(const at::Tensor& rows, int64_t parts) const;
  /// Undoes `split`, for rows of this rank.
  at::Tensor joined(const at::Tensor& split, int64_t rank) const;
};

/// RoPE's cos and sin, without which nothing is rotated, and any norms that come first.
struct Rotation {
  OptionalTensor cos, sin;
  bool interleaved = false;
  rotary::HeadNorms norms{};

  bool has_norms() const { return norms.query_weight.has_value(); }
  rotary::Args of(const at::Tensor& query, const at::Tensor& key, bool transposed = false) const {
    return {query, key, or_undefined(cos), or_undefined(sin), interleaved, transposed};
  }

  /// Whether cos and sin need no gradient, and a kernel can read them.
  bool is_fixed() const;

  /// Packed rows with query and key rotated, or with that step's transpose applied, but not normed. If `in_place`,
  /// the rows are contiguous and `is_kernel_readable`, and autograd is not told.
  at::Tensor applied(const at::Tensor& packed, const HeadLayout& layout, bool transposed, bool in_place) const;
};

/// Whether a rotation may write over the rows.
bool may_rotate_in_place(const at::Tensor& packed);

struct PackedArgs {
  /// The output's rows; the rotated rows, if there is a rotation, which second derivatives go through; the logsumexp.
  using Result = std::array<at::Tensor, 3>;

  at::Tensor packed;
  HeadLayout layout;
  Rotation rotation;
  bool in_place;
  Args split;  // whose query, key and value are views that autograd does not know of

  auto fields() { return std::tie(packed, split.attn_mask); }
  Result run() const;
};

struct PackedGradients {
  at::Tensor packed;
  BackwardArgs split_args;
  Gradients split;  // views of `packed`, and the gradient of the mask

  std::vector<at::Tensor> result() const { return only_defined({packed, split.attn_mask}); }
};

/// `grad` and `output` are rows, like `packed`.
struct PackedBackwardArgs {
  static constexpr const char* kOp = attention::kOp;
  static constexpr const char* kSchema =
      "_packed_attention_backward(Tensor grad, Tensor packed, Tensor? attn_mask, Tensor? padding, Tensor logsumexp, "
      "Tensor? output, Tensor? dropout_key, float p, SymInt[] index_map, bool is_causal, float? scale, int heads, "
      "bool batch_first, int key_heads, ScalarType? mask_dtype, float? fill=None, bool is_decomposed=False, "
      "Tensor? query_offsets=None, Tensor? key_offsets=None, Tensor? query_starts=None, Tensor? key_starts=None, "
      "SymInt[]? padded_lengths=None) -> Tensor[]";
  using Result = std::vector<at::Tensor>;

  at::Tensor grad, packed;
  OptionalTensor attn_mask, padding;
  at::Tensor logsumexp;
  OptionalTensor output;
  Mask mask;
  bool is_causal;
  std::optional<double> scale;
  HeadLayout layout;
  GradDtype mask_dtype;
  Masking masking{};
  Sequences sequences{};

  auto fields() {
    return std::tuple_cat(std::tie(grad, packed, attn_mask, padding, logsumexp, output, mask.key, mask.p,
                                   mask.index_map, is_causal, scale, layout.heads, layout.batch_first, layout.key_heads,
                                   mask_dtype, masking.fill, masking.is_decomposed),
                          sequences.fields());
  }
  /// Only that the rows can be split. `split_args` checks the rest, so that the views are made once.
  void check() const;
  PackedGradients allocate() const;
  bool is_empty() const { return false; }
  Result definition() const;

  BackwardArgs split_args() const;
};

/// Checks that the rows hold this many of query, key and value.
void check_rows(const char* name, const at::Tensor& rows, const HeadLayout& layout, int64_t parts);

/// Gives the operands views of query, key and value.
void take_parts(Operands& operands, const at::Tensor& packed, const HeadLayout& layout);

}  // namespace leanops::ops::attention
