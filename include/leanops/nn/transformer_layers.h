#pragma once

// These stand in for torch::nn's layers, and have their options, children and archives. They do not derive from them:
// torch's `forward` is not virtual, so whatever held one as torch's type would run torch's code without a word.

#include <leanops/export.h>
#include <torch/nn/modules/transformerlayer.h>

namespace leanops::ops::packing {
struct Packing;
}  // namespace leanops::ops::packing

namespace leanops::nn {

using TransformerEncoderLayerOptions = torch::nn::TransformerEncoderLayerOptions;
using TransformerDecoderLayerOptions = torch::nn::TransformerDecoderLayerOptions;

/// A key padding mask, read once for all the layers that skip what it hides. Reading it waits for the device.
class LEANOPS_API Padding {
 public:
  /// No position is padded.
  Padding() = default;
  /// `key_padding_mask` is bool [batch, length], and is true at the padded positions.
  explicit Padding(const at::Tensor& key_padding_mask);

  const at::Tensor& mask() const { return mask_; }
  const ops::packing::Packing* packing() const { return packing_.get(); }

 private:
  at::Tensor mask_;
  std::shared_ptr<const ops::packing::Packing> packing_;
};

/// Self-attention, then a feed-forward network, each followed by dropout, the residual and a LayerNorm.
class LEANOPS_API TransformerEncoderLayerImpl : public torch::nn::Cloneable<TransformerEncoderLayerImpl> {
 public:
  explicit TransformerEncoderLayerImpl(TransformerEncoderLayerOptions options);
  TransformerEncoderLayerImpl(int64_t d_model, int64_t nhead)
      : TransformerEncoderLayerImpl(TransformerEncoderLayerOptions(d_model, nhead)) {}

  /// `src` is [length, batch, d_model]. `src_mask` is [length, length], and is added to the scores.
  /// `src_key_padding_mask` is [batch, length], and is true at the keys to ignore.
  at::Tensor forward(const at::Tensor& src, const at::Tensor& src_mask = {},
                     const at::Tensor& src_key_padding_mask = {});

  /// `forward` on the real positions alone, with the same dropout masks. The output at the others is finite and
  /// otherwise unspecified, and backward raises if a gradient reaches one.
  at::Tensor skip_padding(const at::Tensor& src, const Padding& src_padding, const at::Tensor& src_mask = {});

  void reset() override;
  void reset_parameters();
  void pretty_print(std::ostream& stream) const override;

  TransformerEncoderLayerOptions options;
  /// Draw keys on the CPU, so that one seed gives the same masks on every device.
  bool portable = false;

  // Each call reads the children's parameters, options and modes.
  torch::nn::MultiheadAttention self_attn = nullptr;
  torch::nn::Linear linear1 = nullptr, linear2 = nullptr;
  torch::nn::LayerNorm norm1 = nullptr, norm2 = nullptr;
  torch::nn::Dropout dropout = nullptr, dropout1 = nullptr, dropout2 = nullptr;

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())}, {2, torch::nn::AnyValue(at::Tensor())})
};

TORCH_MODULE(TransformerEncoderLayer);

/// A decoder layer is an encoder layer with attention to `memory` between its two sublayers.
class LEANOPS_API TransformerDecoderLayerImpl : public torch::nn::Cloneable<TransformerDecoderLayerImpl> {
 public:
  explicit TransformerDecoderLayerImpl(TransformerDecoderLayerOptions options);
  TransformerDecoderLayerImpl(int64_t d_model, int64_t nhead)
      : TransformerDecoderLayerImpl(TransformerDecoderLayerOptions(d_model, nhead)) {}

  /// `tgt` and `memory` are [length, batch, d_model], each with a length of its own. The masks are like the encoder's.
  at::Tensor forward(const at::Tensor& tgt, const at::Tensor& memory, const at::Tensor& tgt_mask = {},
                     const at::Tensor& memory_mask = {}, const at::Tensor& tgt_key_padding_mask = {},
                     const at::Tensor& memory_key_padding_mask = {});

  /// As the encoder's.
  at::Tensor skip_padding(const at::Tensor& tgt, const at::Tensor& memory, const Padding& tgt_padding,
                          const Padding& memory_padding, const at::Tensor& tgt_mask = {},
                          const at::Tensor& memory_mask = {});

  void reset() override;
  void reset_parameters();
  void pretty_print(std::ostream& stream) const override;

  TransformerDecoderLayerOptions options;
  /// Draw keys on the CPU, so that one seed gives the same masks on every device.
  bool portable = false;

  torch::nn::MultiheadAttention self_attn = nullptr, multihead_attn = nullptr;
  torch::nn::Linear linear1 = nullptr, linear2 = nullptr;
  torch::nn::LayerNorm norm1 = nullptr, norm2 = nullptr, norm3 = nullptr;
  torch::nn::Dropout dropout = nullptr, dropout1 = nullptr, dropout2 = nullptr, dropout3 = nullptr;

 protected:
  FORWARD_HAS_DEFAULT_ARGS({2, torch::nn::AnyValue(at::Tensor())}, {3, torch::nn::AnyValue(at::Tensor())},
                           {4, torch::nn::AnyValue(at::Tensor())}, {5, torch::nn::AnyValue(at::Tensor())})
};

TORCH_MODULE(TransformerDecoderLayer);

}  // namespace leanops::nn
