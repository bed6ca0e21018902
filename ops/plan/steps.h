#pragma once

// The steps of a plan. Each reads and writes numbered *slots*, and has `fields()`, from which follow how Python
// describes it, how long a slot lives, and the plan's signature.

#include <variant>

#include "ops/common/epilogue.h"

namespace leanops::ops::plan {

constexpr int64_t kNoSlot = -1;

struct In {
  int64_t slot = kNoSlot;

  bool is_given() const { return slot != kNoSlot; }
};

struct Out {
  int64_t slot = kNoSlot;

  operator In() const { return {slot}; }  // NOLINT(google-explicit-constructor): a result is an operand.
};

/// A constant from -1 on. Below that, -2 stands for the first of the call's numbers, -3 for the second, and so on.
struct Number {
  int64_t code = 0;
};

template <class Each>
using List = c10::SmallVector<Each, 4>;

struct Dropout {
  double p = 0;
  In key;                 // Without one, the step draws its own.
  bool portable = false;  // on the CPU
  List<Number> global_size, global_offset;
  In rows{};  // `Mask::rows`. The window is then the padded tensor's, and may cut only its first dimension.

  auto fields() { return std::tie(p, key, portable, global_size, global_offset, rows); }
};

/// residual + dropout(activation(x @ weight^T + bias)), for each of the weights side by side.
struct Linear {
  static constexpr const char* kName = "linear";
  In x;
  List<In> weights, biases;
  In residual;
  Activation activation;
  Dropout dropout;
  Out y;

  auto fields() {
    return std::tuple_cat(std::tie(x, weights, biases, residual, activation), dropout.fields(), std::tie(y));
  }
};

/// x @ weight^T + bias, for a frozen bias and the weight of `dequantize::Args`.
struct Linear4Bit {
  static constexpr const char* kName = "linear_4bit";
  In x, packed, levels, scales, scale_levels, group_scales, scale_offset, bias;
  int64_t out, in, block_size;
  Out y;

  auto fields() {
    return std::tie(x, packed, levels, scales, scale_levels, group_scales, scale_offset, bias, out, in, block_size, y);
  }
};

/// residual + dropout(activation(x + bias)).
struct BiasDropoutAdd {
  static constexpr const char* kName = "bias_dropout_add";
  In x, bias, residual;
  Activation activation;
  Dropout dropout;
  Out y;

  auto fields() { return std::tuple_cat(std::tie(x, bias, residual, activation), dropout.fields(), std::tie(y)); }
};

/// scale dropout(x) down^T up^T, added to `base` or else to x weight^T + bias.
struct Lora {
  static constexpr const char* kName = "lora";
  In x, weight, bias, base, down, up;
  double scale;
  Dropout dropout;
  Out y;

  auto fields() {
    return std::tuple_cat(std::tie(x, weight, bias, base, down, up, scale), dropout.fields(), std::tie(y));
  }
};

struct NormOptions {
  In weight, bias;
  bool centred;
  double eps, weight_offset;
  at::ScalarType dtype;

  auto fields() { return std::tie(weight, bias, centred, eps, weight_offset, dtype); }
};

struct LoneNorm {
  static constexpr const char* kName = "norm";
  In x;
  NormOptions norm;
  Out y;

  auto fields() { return std::tuple_cat(std::tie(x), norm.fields(), std::tie(y)); }
};

/// total = residual + dropout(x + bias), and its norm, which has a weight and no offset. `for_gemms` may be left out.
/// It is `normed`, in the dtype of autocast if the same kernel can write that.
struct AddNorm {
  static constexpr const char* kName = "add_norm";
  In x, bias, residual;
  Dropout dropout;
  NormOptions norm;
  Out normed, total, for_gemms;

  auto fields() {
    return std::tuple_cat(std::tie(x, bias, residual), dropout.fields(), norm.fields(),
                          std::tie(normed, total, for_gemms));
  }
};

/// dropout(activation(gate) * up). Without `up`, the two are the halves of `gate`.
struct Gate {
  static constexpr const char* kName = "gate";
  In gate, up;
  bool gate_first;
  Activation activation;
  Dropout dropout;
  Out y;

  auto fields() { return std::tuple_cat(std::tie(gate, up, gate_first, activation), dropout.fields(), std::tie(y)); }
};

/// With weights, an RMS norm of each head comes first.
struct RopeOptions {
  In cos, sin;
  bool interleaved = false;
  In query_weight, key_weight;
  double eps = 0, weight_offset = 0;

  auto fields() { return std::tie(cos, sin, interleaved, query_weight, key_weight, eps, weight_offset); }
};

struct Rope {
  static constexpr const char* kName = "rope";
  In query, key;
  RopeOptions rope;
  Out rotated_query, rotated_key;

  auto fields() { return std::tuple_cat(std::tie(query, key), rope.fields(), std::tie(rotated_query, rotated_key)); }
};

/// With offsets, attention's operands are one row of packed sequences: see scaled_dot_product_attention/sequences.h.
struct Sequences {
  In query_offsets, key_offsets, query_starts, key_starts;
  Number max_q, max_k;

  auto fields() { return std::tie(query_offsets, key_offsets, query_starts, key_starts, max_q, max_k); }
};

struct AttentionOptions {
  In mask, padding;
  Dropout dropout;
  Number is_causal;
  std::optional<double> scale, fill;
  bool is_decomposed = false;
  Sequences sequences{};

  auto fields() {
    return std::tuple_cat(std::tie(mask, padding), dropout.fields(), std::tie(is_causal, scale, fill, is_decomposed),
                          sequences.fields());
  }
};

struct Attention {
  static constexpr const char* kName = "attention";
  In query, key, value;
  Number enable_gqa;
  AttentionOptions options;
  Out y;

  auto fields() { return std::tuple_cat(std::tie(query, key, value, enable_gqa), options.fields(), std::tie(y)); }
};

/// Attention on rows that hold query, key and value side by side. It gives rows. RoPE may write over `qkv`, so nothing
/// else may read that.
struct FusedQkvAttention {
  static constexpr const char* kName = "fused_qkv_attention";
  In qkv;
  int64_t heads, key_heads;
  bool batch_first;
  RopeOptions rope;
  AttentionOptions options;
  Out y;

  auto fields() {
    return std::tuple_cat(std::tie(qkv, heads, key_heads, batch_first), rope.fields(), options.fields(), std::tie(y));
  }
};

/// Always a copy.
struct Cast {
  static constexpr const char* kName = "cast";
  In x;
  at::ScalarType dtype;
  Out y;

  auto fields() { return std::tie(x, dtype, y); }
};

/// Packs or unpacks, as `packing::Args` does.
struct TakeRows {
  static constexpr const char* kName = "take_rows";
  In x, rows, inverse;
  bool checks_gradient;
  Out y;

  auto fields() { return std::tie(x, rows, inverse, checks_gradient, y); }
};

// Autograd does not know the results of the last three for views, so only other steps may read them.

struct Reshape {
  static constexpr const char* kName = "reshape";
  In x;
  List<Number> sizes;
  Out y;

  auto fields() { return std::tie(x, sizes, y); }
};

struct Permute {
  static constexpr const char* kName = "permute";
  In x;
  List<int64_t> dims;
  Out y;

  auto fields() { return std::tie(x, dims, y); }
};

/// Cuts x in two, before index `at` of `dim`.
struct Split {
  static constexpr const char* kName = "split";
  In x;
  int64_t dim, at;
  Out first, second;

  auto fields() { return std::tie(x, dim, at, first, second); }
};

using Step = std::variant<Linear, Linear4Bit, BiasDropoutAdd, Lora, LoneNorm, AddNorm, Gate, Rope, Attention,
                          FusedQkvAttention, Cast, TakeRows, Reshape, Permute, Split>;

}  // namespace leanops::ops::plan
