#include <ATen/ops/zeros.h>

#include "ops/attention/definition.h"

namespace leanops {
namespace {

/// A block has about this many weights: enough to fill a GPU, and 128 MiB in float32.
constexpr int64_t kBlockWeights = int64_t{1} << 25;
/// With fewer, the products would be bound by reading the keys and values.
constexpr int64_t kFewestQueries = 32;

/// Some of the queries, and the keys that they can see.
struct Block {
  int64_t first_query, queries, keys;

  at::Tensor queries_of(const at::Tensor& tensor) const { return tensor.narrow(-2, first_query, queries); }
  at::Tensor keys_of(const at::Tensor& tensor) const { return tensor.narrow(-2, 0, keys); }

  /// For a tensor that broadcasts to the weights.
  at::Tensor weights_of(const at::Tensor& tensor) const {
    if (!tensor.defined()) return tensor;
    return (tensor.size(-2) == 1 ? tensor : queries_of(tensor)).slice(-1, 0, keys);
  }

  Attention part_of(const Attention& whole) const {
    Attention part = whole;
    part.query = queries_of(whole.query);
    part.key = keys_of(whole.key);
    part.value = keys_of(whole.value);
    part.attn_mask = weights_of(whole.attn_mask);
    std::vector<c10::SymInt>& index_map = part.mask.index_map;
    index_map.back() += index_map.end()[-3] * first_query;
    return part;
  }
};

/// Calls `body(block, part)`, where `part` is the `widened` call on that block alone.
template <class Body>
void for_each_block(const Attention& attention, const Body& body) {
  Attention whole = plain::widened(attention);
  const int64_t queries = whole.query.size(-2), keys = whole.key.size(-2);
  if (whole.mask.index_map.empty()) {
    const at::SymDimVector shape = with_width(whole.query, keys), origin(shape.size(), 0);
    whole.mask.index_map = index_map_of("scaled_dot_product_attention", shape,
                                        {{}, c10::SymIntArrayRef(shape), c10::SymIntArrayRef(origin)});
  }
  const int64_t heads = c10::multiply_integers(whole.query.sizes().begin(), whole.query.sizes().end() - 2);
  const int64_t step =
      std::max<int64_t>(kBlockWeights / std::max<int64_t>(heads * keys, 1) / kFewestQueries, 1) * kFewestQueries;
  for (int64_t first = 0; first < queries; first += step) {
    const int64_t count = std::min(step, queries - first);
    const Block block{first, count, whole.is_causal ? std::min(keys, first + count) : keys};
    body(block, block.part_of(whole));
  }
}

class Blockwise final : public AttentionBackend {
  void forward(const at::Tensor& output, const at::Tensor& statistics, const Attention& attention) const override {
    statistics.zero_();  // A block holds whole rows of weights, so backward needs none.
    for_each_block(attention, [&](const Block& block, const Attention& part) {
      block.queries_of(output).copy_(plain::attend(part, block.first_query));
    });
  }

  void backward(const AttentionGradients& gradients, const at::Tensor& grad, const at::Tensor& statistics,
                const Attention& attention) const override {
    const auto zeros_like = [&](const at::Tensor& gradient) {
      return gradient.defined() ? at::zeros(gradient.sizes(), statistics.options()) : at::Tensor();
    };
    const at::Tensor key = zeros_like(gradients.key), value = zeros_like(gradients.value);
    const at::Tensor attn_mask = zeros_like(gradients.attn_mask);
    for_each_block(attention, [&](const Block& block, const Attention& part) {
      const AttentionGradients own = plain::attend_backward(block.queries_of(grad), part, gradients, block.first_query);
      if (own.query.defined()) block.queries_of(gradients.query).copy_(own.query);
      if (key.defined()) block.keys_of(key).add_(plain::summed_to_heads_of(key, own.key));
      if (value.defined()) block.keys_of(value).add_(plain::summed_to_heads_of(value, own.value));
      if (attn_mask.defined()) block.weights_of(attn_mask).add_(own.attn_mask);
    });
    if (key.defined()) gradients.key.copy_(key);
    if (value.defined()) gradients.value.copy_(value);
    if (attn_mask.defined()) gradients.attn_mask.copy_(attn_mask);
  }
};

}  // namespace

const AttentionBackend& blockwise_attention() {
  static const Blockwise instance;
  return instance;
}

}  // namespace leanops
