#pragma once

// What torch's TransformerEncoderLayer and TransformerDecoderLayer compute, as a plan.
// The C++ modules and the converted Python layers both describe themselves as a `Layer`, on every call.

#include <functional>

#include "ops/common/optional.h"
#include "ops/math/activation.h"
#include "ops/packing/packing.h"
#include "ops/plan/saving.h"

namespace leanops::ops::transformer_layer {

struct Affine {
  at::Tensor weight;
  OptionalTensor bias;
};

struct LayerNorm : Affine {
  double eps;
};

struct Dropout {
  double p = 0;           // 0 in eval
  bool portable = false;  // whether keys are drawn on the CPU
  /// The input is part `shard_index` of `shard_count` along `shard_dim`. Attention's weights are split along 0.
  int64_t shard_index = 0, shard_count = 1, shard_dim = 0;

  auto fields() { return std::tie(p, portable, shard_index, shard_count, shard_dim); }
};

/// What follows attention or the feed-forward's activation: a GEMM, dropout and the residual. The norm comes
/// after those, or before the whole sublayer.
struct Sublayer {
  Affine out;
  Dropout dropout;
  LayerNorm norm;
};

/// The masks are torch's: a bool one is true where a query may NOT look, and a floating one is added.
struct Attention : Sublayer {
  Affine in;  // query's rows, then key's and value's
  int64_t heads;
  Dropout weights_dropout;
  OptionalTensor mask;     // [queries, keys] or [batch * heads, queries, keys]
  OptionalTensor padding;  // [batch, keys]
  bool is_causal = false;  // a promise about `mask`
  /// The keys' real rows. Self-attention's are the layer's, and it then gives zeros at the others.
  std::optional<packing::Packing> packing{};
};

struct FeedForward : Sublayer {
  Affine in;
  math::Activation activation;
  /// If given, it runs in the place of `activation`, in a pass of its own.
  std::function<at::Tensor(const at::Tensor&)> other_activation;
  Dropout inner_dropout;
};

struct Layer {
  const char* name;  // for errors
  Attention self_attention;
  std::optional<Attention> cross_attention;  // in a decoder
  FeedForward feed_forward;
  bool batch_first = false, norm_first = false;
  plan::Saving saving = plan::Saving::kEach;
};

/// x is [length, batch, width], batch first if the layer says so, or [length, width]. `memory` is laid out alike, and
/// is read only by cross-attention. These, the masks and the rates are checked before a key is drawn.
at::Tensor run(const Layer& layer, const at::Tensor& x, const OptionalTensor& memory);

}  // namespace leanops::ops::transformer_layer
