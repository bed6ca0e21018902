#include <ATen/ExpandUtils.h>
#include <leanops/nn/transformer_layers.h>
#include <torch/nn/init.h>

#include <array>
#include <functional>
#include <variant>

#include "nn/shared.h"
#include "ops/transformer_layer/layer.h"

namespace leanops::nn {

namespace {

namespace layer = ops::transformer_layer;

constexpr const char* kEncoderLayer = "nn.TransformerEncoderLayer";
constexpr const char* kDecoderLayer = "nn.TransformerDecoderLayer";

using ActivationFunction = std::function<at::Tensor(const at::Tensor&)>;

void check_activation(const char* name, const torch::nn::activation_t& activation) {
  const auto* function = std::get_if<ActivationFunction>(&activation);
  LEANOPS_CHECK_VALUE(!function || *function, name,
                      "activation must be kReLU, kGELU or a function, but got an empty function");
}

math::Activation fused_activation(const torch::nn::activation_t& activation) {
  using math::Activations;
  struct {
    auto operator()(torch::enumtype::kReLU /*tag*/) const { return Activations::position_of(math::Relu{}); }
    auto operator()(torch::enumtype::kGELU /*tag*/) const { return Activations::position_of(math::Gelu{}); }
    auto operator()(const ActivationFunction& /*function*/) const { return math::Activation::kNone; }
  } choose;
  return std::visit(choose, activation);
}

template <class Options>
void check_layer_options(const char* name, const Options& options) {
  const int64_t width = options.d_model(), heads = options.nhead();
  LEANOPS_CHECK_VALUE(width >= 1, name, "d_model must be at least 1, but got ", width);
  LEANOPS_CHECK_VALUE(heads >= 1 && width % heads == 0, name, "nhead must be a positive divisor of d_model, ", width,
                      ", but got ", heads);
  LEANOPS_CHECK_VALUE(options.dim_feedforward() >= 0, name, "dim_feedforward must be at least 0, but got ",
                      options.dim_feedforward());
  LEANOPS_CHECK_VALUE(options.dropout() >= 0 && options.dropout() <= 1, name,
                      "dropout must be between 0 and 1, but got ", options.dropout());
  check_activation(name, options.activation());
}

/// Takes the children of a new layer of torch's, so that their names, order and first weights cannot differ from its.
template <class Ours, class Stock>
void adopt_children(Ours& ours, const Stock& stock) {
  for (const auto& child : stock.named_children()) ours.register_module(child.key(), child.value());
  ours.self_attn = stock.self_attn;
  ours.linear1 = stock.linear1;
  ours.linear2 = stock.linear2;
  ours.norm1 = stock.norm1;
  ours.norm2 = stock.norm2;
  ours.dropout = stock.dropout;
  ours.dropout1 = stock.dropout1;
  ours.dropout2 = stock.dropout2;
}

/// Like torch's, it leaves the weight of `out_proj` as it is.
void reset_attention(const torch::nn::MultiheadAttention& attention) {
  torch::nn::init::xavier_uniform_(attention->in_proj_weight);
  fill_defined({attention->in_proj_bias, attention->out_proj->bias}, 0);
}

void print_layer(std::ostream& stream, const char* name, bool portable) {
  stream << "leanops::nn::" << name << (portable ? "(portable=true)" : "");
}

/// Reads torch's modules as the parts of a `Layer`, and refuses what a `Layer` cannot say.
struct LayerReader {
  const char* name;
  bool portable;

  static layer::Affine affine(const torch::nn::Linear& linear) { return {linear->weight, if_defined(linear->bias)}; }

  layer::Dropout dropout(const torch::nn::Module& module, double p) const {
    return {module.is_training() ? p : 0, portable};
  }

  layer::Dropout dropout(const torch::nn::Dropout& module) const { return dropout(*module, module->options.p()); }

  layer::Sublayer sublayer(const torch::nn::Linear& out, const torch::nn::Dropout& after,
                           const torch::nn::LayerNorm& norm) const {
    const at::IntArrayRef shape = norm->options.normalized_shape();
    LEANOPS_CHECK_VALUE(shape.size() == 1, name, "a norm's normalized_shape must be [d_model], but got ", shape);
    const at::Tensor weight = norm->weight.defined() ? norm->weight : at::ones(shape, out->weight.options());
    return {affine(out), dropout(after), {{weight, if_defined(norm->bias)}, norm->options.eps()}};
  }

  /// LibTorch adds this mask to the scores whatever its dtype, where Python takes true to hide a key. A caller could
  /// mean either by a bool mask.
  OptionalTensor added_mask(const char* argument, const at::Tensor& mask, const at::Tensor& queries,
                            const at::Tensor& keys) const {
    if (!mask.defined()) return std::nullopt;
    LEANOPS_CHECK_TYPE(mask.is_floating_point(), name, argument, " must be floating, with -inf where a query may not ",
                       "look, but got ", dtype_name(mask.scalar_type()),
                       ". LibTorch's own layer adds such a mask to the scores, so there it hides nothing");
    check_supported(name, argument, mask);
    if (queries.dim() == 0 || keys.dim() == 0) return mask;
    const std::array<int64_t, 2> scores{queries.size(0), keys.size(0)};
    const bool broadcasts = !mask.sizes().equals(scores) && at::is_expandable_to(mask.sizes(), scores);
    return broadcasts ? mask.expand(scores) : mask;
  }

  layer::Attention attention(const torch::nn::MultiheadAttention& module, const torch::nn::Dropout& after,
                             const torch::nn::LayerNorm& norm, OptionalTensor mask, const at::Tensor& padding) const {
    const torch::nn::MultiheadAttentionOptions& options = module->options;
    LEANOPS_CHECK_VALUE(!options.add_zero_attn(), name, "attention's add_zero_attn must be false, but got true");
    LEANOPS_CHECK_VALUE(!module->bias_k.defined() && !module->bias_v.defined(), name,
                        "attention's add_bias_kv must be false, but got true");
    LEANOPS_CHECK_VALUE(module->in_proj_weight.defined(), name, "attention's kdim and vdim must be its embed_dim, ",
                        options.embed_dim(), ", but got ", options.kdim(), " and ", options.vdim());
    return {sublayer(module->out_proj, after, norm),
            {module->in_proj_weight, if_defined(module->in_proj_bias)},
            options.num_heads(),
            dropout(*module, options.dropout()),
            std::move(mask),
            if_defined(padding)};
  }

  template <class Module>
  layer::FeedForward feed_forward(const Module& module, const torch::nn::Dropout& after,
                                  const torch::nn::LayerNorm& norm) const {
    const torch::nn::activation_t& activation = module.options.activation();
    check_activation(name, activation);
    const auto* function = std::get_if<ActivationFunction>(&activation);
    return {sublayer(module.linear2, after, norm), affine(module.linear1), fused_activation(activation),
            function ? ActivationFunction(std::cref(*function)) : nullptr, dropout(module.dropout)};
  }
};

layer::Layer read_layer(const TransformerEncoderLayerImpl& module, const at::Tensor& src, const at::Tensor& mask,
                        const at::Tensor& padding) {
  check_floating(kEncoderLayer, "src", src);
  const LayerReader read{kEncoderLayer, module.portable};
  layer::Attention self = read.attention(module.self_attn, module.dropout1, module.norm1,
                                         read.added_mask("src_mask", mask, src, src), padding);
  return {kEncoderLayer, std::move(self), std::nullopt, read.feed_forward(module, module.dropout2, module.norm2)};
}

layer::Layer read_layer(const TransformerDecoderLayerImpl& module, const at::Tensor& tgt, const at::Tensor& memory,
                        const at::Tensor& tgt_mask, const at::Tensor& memory_mask, const at::Tensor& tgt_padding,
                        const at::Tensor& memory_padding) {
  check_floating(kDecoderLayer, "tgt", tgt);
  check_floating(kDecoderLayer, "memory", memory);
  const LayerReader read{kDecoderLayer, module.portable};
  layer::Attention self = read.attention(module.self_attn, module.dropout1, module.norm1,
                                         read.added_mask("tgt_mask", tgt_mask, tgt, tgt), tgt_padding);
  layer::Attention cross = read.attention(module.multihead_attn, module.dropout2, module.norm2,
                                          read.added_mask("memory_mask", memory_mask, tgt, memory), memory_padding);
  return {kDecoderLayer, std::move(self), std::move(cross), read.feed_forward(module, module.dropout3, module.norm3)};
}

void take_packing(layer::Attention& attention, const Padding& padding) {
  if (padding.packing() != nullptr) attention.packing = *padding.packing();
}

}  // namespace

Padding::Padding(const at::Tensor& key_padding_mask) {
  constexpr const char* kName = "nn.Padding";
  check_supported(kName, "key_padding_mask", key_padding_mask);
  LEANOPS_CHECK_VALUE(key_padding_mask.scalar_type() == at::kBool && key_padding_mask.dim() == 2, kName,
                      "key_padding_mask must be bool [batch, length], but got ",
                      dtype_name(key_padding_mask.scalar_type()), " ", key_padding_mask.sizes());
  mask_ = key_padding_mask.clone();
  const int64_t batch = mask_.size(0), length = mask_.size(1);
  const at::Tensor spans =
      ops::packing::real_spans({mask_.logical_not().view({batch, 1, 1, length}), std::nullopt}, batch, length);
  packing_ = std::make_shared<ops::packing::Packing>(
      ops::packing::Packing::of(spans, length, /*batch_first=*/false, mask_.device()));
}

TransformerEncoderLayerImpl::TransformerEncoderLayerImpl(TransformerEncoderLayerOptions options)
    : options(std::move(options)) {
  TransformerEncoderLayerImpl::reset();
}

void TransformerEncoderLayerImpl::reset() {
  check_layer_options(kEncoderLayer, options);
  adopt_children(*this, torch::nn::TransformerEncoderLayerImpl(options));
}

void TransformerEncoderLayerImpl::reset_parameters() {
  reset_attention(self_attn);
  linear1->reset_parameters();
  linear2->reset_parameters();
  norm1->reset_parameters();
  norm2->reset_parameters();
}

at::Tensor TransformerEncoderLayerImpl::forward(const at::Tensor& src, const at::Tensor& src_mask,
                                                const at::Tensor& src_key_padding_mask) {
  return layer::run(read_layer(*this, src, src_mask, src_key_padding_mask), src, std::nullopt);
}

at::Tensor TransformerEncoderLayerImpl::skip_padding(const at::Tensor& src, const Padding& src_padding,
                                                     const at::Tensor& src_mask) {
  layer::Layer described = read_layer(*this, src, src_mask, src_padding.mask());
  take_packing(described.self_attention, src_padding);
  return layer::run(described, src, std::nullopt);
}

void TransformerEncoderLayerImpl::pretty_print(std::ostream& stream) const {
  print_layer(stream, "TransformerEncoderLayer", portable);
}

TransformerDecoderLayerImpl::TransformerDecoderLayerImpl(TransformerDecoderLayerOptions options)
    : options(std::move(options)) {
  TransformerDecoderLayerImpl::reset();
}

void TransformerDecoderLayerImpl::reset() {
  check_layer_options(kDecoderLayer, options);
  const torch::nn::TransformerDecoderLayerImpl stock(options);
  adopt_children(*this, stock);
  multihead_attn = stock.multihead_attn;
  norm3 = stock.norm3;
  dropout3 = stock.dropout3;
}

void TransformerDecoderLayerImpl::reset_parameters() {
  reset_attention(self_attn);
  reset_attention(multihead_attn);
  linear1->reset_parameters();
  linear2->reset_parameters();
  norm1->reset_parameters();
  norm2->reset_parameters();
  norm3->reset_parameters();
}

at::Tensor TransformerDecoderLayerImpl::forward(const at::Tensor& tgt, const at::Tensor& memory,
                                                const at::Tensor& tgt_mask, const at::Tensor& memory_mask,
                                                const at::Tensor& tgt_key_padding_mask,
                                                const at::Tensor& memory_key_padding_mask) {
  return layer::run(
      read_layer(*this, tgt, memory, tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask), tgt,
      memory);
}

at::Tensor TransformerDecoderLayerImpl::skip_padding(const at::Tensor& tgt, const at::Tensor& memory,
                                                     const Padding& tgt_padding, const Padding& memory_padding,
                                                     const at::Tensor& tgt_mask, const at::Tensor& memory_mask) {
  layer::Layer described =
      read_layer(*this, tgt, memory, tgt_mask, memory_mask, tgt_padding.mask(), memory_padding.mask());
  take_packing(described.self_attention, tgt_padding);
  take_packing(described.cross_attention.value(), memory_padding);
  return layer::run(described, tgt, memory);
}

void TransformerDecoderLayerImpl::pretty_print(std::ostream& stream) const {
  print_layer(stream, "TransformerDecoderLayer", portable);
}

}  // namespace leanops::nn
