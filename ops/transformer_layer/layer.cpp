#include "ops/transformer_layer/layer.h"

#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/common/torch_internals.h"
#include "ops/dropout/args.h"
#include "ops/linear/args.h"
#include "ops/norm/args.h"
#include "ops/scaled_dot_product_attention/packed.h"
#include "ops/transformer_layer/masks.h"

namespace leanops::ops::transformer_layer {
namespace {

/// Where a dropout's keys come from, and which part of the whole batch's mask it takes.
class Draw {
 public:
  Draw(const Dropout& dropout, c10::SymIntArrayRef size, int64_t dim) {
    if (dropout.portable) generator_ = internals::default_cpu_generator();
    if (dropout.shard_count == 1) return;
    const auto rank = static_cast<int64_t>(size.size());
    LEANOPS_CHECK_VALUE(dim >= -rank && dim < rank, "distributed.shard_batch", "dim is ", dim, ", but x has ", rank,
                        " dimensions");
    const int64_t along = dim < 0 ? dim + rank : dim;
    whole_.assign(size.begin(), size.end());
    offset_.assign(rank, 0);
    offset_[along] = size[along] * dropout.shard_index;
    whole_[along] *= dropout.shard_count;
  }

  const std::optional<at::Generator>& generator() const { return generator_; }
  Window window() const {
    return whole_.empty() ? Window{} : Window{{}, c10::SymIntArrayRef(whole_), c10::SymIntArrayRef(offset_)};
  }

 private:
  std::optional<at::Generator> generator_;
  at::SymDimVector whole_, offset_;
};

/// What one sublayer hands to the next.
struct Stream {
  at::Tensor input;  // of its first GEMM
  at::Tensor residual;
};

/// One call of a layer.
class Pass {
 public:
  explicit Pass(const Layer& layer) : layer_(layer) {}

  Stream start(const at::Tensor& x) const {
    if (!layer_.norm_first) return {x, x};
    const LayerNorm& norm = layer_.self_attention.norm;
    const auto dtype_id = static_cast<int64_t>(internals::autocast_dtype(x));
    auto [normed, residual] = norm::apply({{x, norm.weight, norm.bias, /*centred=*/true, norm.eps, 0, dtype_id}});
    return {std::move(normed), std::move(residual)};
  }

  /// The input of attention's last GEMM. Without a memory, x attends to itself.
  at::Tensor attend(const Attention& attention, const Masks& masks, const at::Tensor& x,
                    const OptionalTensor& memory) const {
    const attention::HeadLayout layout{attention.heads, layer_.batch_first};
    const Dropout& dropout = attention.weights_dropout;
    const Draw draw(
        dropout, {layout.batch_of(x), attention.heads, layout.length_of(x), layout.length_of(memory ? *memory : x)}, 0);
    const OptionalTensor no_key;
    attention::Request request{{{}, {}, {}, masks.attn_mask, masks.padding},
                               dropout.p,
                               masks.is_causal,
                               std::nullopt,
                               /*enable_gqa=*/false,
                               no_key,
                               draw.generator(),
                               draw.window(),
                               /*prefers_flash=*/true};
    if (!memory) return attention::answer(std::move(request), gemm(x, attention.in), layout);

    const auto [for_queries, for_keys] = queries_and_rest(attention.in);
    const std::vector<at::Tensor> keys_and_values = layout.split(gemm(*memory, for_keys), 2);
    request.operands.query = layout.split(gemm(x, for_queries), 1)[0];
    request.operands.key = keys_and_values[0];
    request.operands.value = keys_and_values[1];
    return layout.joined(attention::answer(request), x.dim());
  }

  /// The input of the feed-forward's last GEMM.
  at::Tensor activate(const at::Tensor& x) const {
    const FeedForward& feed_forward = layer_.feed_forward;
    if (!feed_forward.other_activation) {
      return gemm(x, feed_forward.in, feed_forward.activation, feed_forward.inner_dropout);
    }
    const at::Tensor activated = feed_forward.other_activation(gemm(x, feed_forward.in));
    const Mask mask = mask_of(feed_forward.inner_dropout, activated, activated.sym_sizes());
    return mask.drops() ? call(dropout::Args{activated, mask}) : activated;
  }

  /// Ends a sublayer with its last GEMM. `next` is null at the end of the layer, where the residual is the output.
  Stream end(const Sublayer& sublayer, const at::Tensor& x, const at::Tensor& given_residual,
             const Sublayer* next) const {
    // `+` gives the wider dtype, but the ops give the residual's.
    const at::ScalarType gemm_dtype = internals::autocast_dtype(x);
    const at::Tensor residual = given_residual.to(c10::promoteTypes(given_residual.scalar_type(), gemm_dtype));
    if (layer_.norm_first && !next) return {{}, gemm(x, sublayer.out, Activation::kNone, sublayer.dropout, residual)};

    const LayerNorm& norm = (layer_.norm_first ? *next : sublayer).norm;
    // A norm that comes first feeds only a GEMM. CUDA's autocast runs any other in float32.
    const bool is_upcast = x.is_cuda() && internals::is_under_autocast(x);
    const at::ScalarType dtype = layer_.norm_first ? gemm_dtype : is_upcast ? at::kFloat : residual.scalar_type();
    linear::ThenNormArgs args{{x, {sublayer.out.weight}},
                              {{{}, sublayer.out.bias, residual, {}, 0},
                               norm.weight,
                               norm.bias,
                               /*centred=*/true,
                               norm.eps,
                               static_cast<int64_t>(dtype)},
                              /*wants_copy=*/next != nullptr};
    args.gemm.check();
    args.norm.total.mask = mask_of(sublayer.dropout, x, args.gemm.shape());
    const linear::Normed out = linear::apply(args);
    return {out.for_gemms, layer_.norm_first ? out.total : out.normed};
  }

 private:
  Mask mask_of(const Dropout& dropout, const at::Tensor& x, c10::SymIntArrayRef size) const {
    const Draw draw(dropout, size, dropout.shard_dim);
    return mask_for(layer_.name, x, size, dropout.p, /*training=*/true, std::nullopt, draw.generator(), draw.window());
  }

  at::Tensor gemm(const at::Tensor& x, const Affine& affine, Activation activation = Activation::kNone,
                  const Dropout& dropout = {}, const OptionalTensor& residual = std::nullopt) const {
    linear::Args args{{x, {affine.weight}}, {or_undefined(affine.bias)}, residual, activation, {}};
    args.check();
    args.mask = mask_of(dropout, x, args.gemm.shape());
    return linear::apply(args);
  }

  static std::pair<Affine, Affine> queries_and_rest(const Affine& in) {
    const auto parts = [](const at::Tensor& whole) {
      const c10::SymInt width = whole.sym_size(0) / 3;
      return whole.split_with_sizes_symint({width, 2 * width});
    };
    const std::vector<at::Tensor> weights = parts(in.weight),
                                  biases = in.bias ? parts(*in.bias) : std::vector<at::Tensor>(2);
    return {{weights[0], if_defined(biases[0])}, {weights[1], if_defined(biases[1])}};
  }

  const Layer& layer_;
};

void check_numbers(const char* op, const Sublayer& sublayer, const Dropout& inner_dropout) {
  check_probability(op, inner_dropout.p);
  check_probability(op, sublayer.dropout.p);
  check_eps(op, sublayer.norm.eps);
}

void check_attention(const char* op, const Attention& attention, const char* name, const at::Tensor& x) {
  check_floating(op, name, x);
  const at::Tensor& weight = attention.in.weight;
  check_floating(op, "in_proj_weight", weight);
  LEANOPS_CHECK_VALUE(weight.dim() == 2 && weight.sym_size(0) == 3 * weight.sym_size(1), op,
                      "in_proj_weight must be [3 * width, width], but got ", weight.sym_sizes());
  const c10::SymInt width = weight.sym_size(1);
  LEANOPS_CHECK_VALUE((x.dim() == 2 || x.dim() == 3) && x.sym_size(-1) == width, op, name,
                      " must have 2 or 3 dimensions and a width of ", width, ", but got ", x.sym_sizes());
  LEANOPS_CHECK_VALUE(attention.heads > 0 && width % attention.heads == 0, op, "heads must divide the width, ", width,
                      ", but got ", attention.heads);
  check_numbers(op, attention, attention.weights_dropout);
}

void check_memory(const Layer& layer, const at::Tensor& x, const at::Tensor& memory) {
  check_attention(layer.name, *layer.cross_attention, "memory", memory);
  ReferenceOperand(layer.name, "the input", x).check_same_device("memory", memory);
  const int64_t batch = layer.batch_first ? 0 : 1;
  LEANOPS_CHECK_VALUE(memory.dim() == x.dim() && (x.dim() == 2 || memory.sym_size(batch) == x.sym_size(batch)),
                      layer.name, "memory must have the batch of the input ", x.sym_sizes(), ", but got ",
                      memory.sym_sizes());
  LEANOPS_CHECK_TYPE(internals::autocast_dtype(memory) == internals::autocast_dtype(x), layer.name, "memory must be ",
                     dtype_name(x.scalar_type()), " like the input, but got ", dtype_name(memory.scalar_type()));
}

}  // namespace

at::Tensor run(const Layer& layer, const at::Tensor& x, const OptionalTensor& memory) {
  const auto& [name, self, cross, feed_forward, batch_first, norm_first] = layer;
  check_attention(name, self, "the input", x);
  if (cross) check_memory(layer, x, or_undefined(memory));
  check_numbers(name, feed_forward, feed_forward.inner_dropout);
  LEANOPS_CHECK_TYPE(internals::autocast_dtype(x) == internals::autocast_dtype(self.in.weight), name,
                     "the input must be ", dtype_name(self.in.weight.scalar_type()), " like the weights, but got ",
                     dtype_name(x.scalar_type()));
  const Masks own_masks = masks_of(layer, self, x, x);
  const Masks cross_masks = cross ? masks_of(layer, *cross, x, *memory) : Masks{};

  const Pass pass(layer);
  const Sublayer& second = cross ? static_cast<const Sublayer&>(*cross) : feed_forward;
  Stream stream = pass.start(x);
  stream = pass.end(self, pass.attend(self, own_masks, stream.input, std::nullopt), stream.residual, &second);
  if (cross) {
    stream = pass.end(*cross, pass.attend(*cross, cross_masks, stream.input, memory), stream.residual, &feed_forward);
  }
  return pass.end(feed_forward, pass.activate(stream.input), stream.residual, nullptr).residual;
}

}  // namespace leanops::ops::transformer_layer
