#include "ops/transformer_layer/layer.h"

#include "ops/common/checks.h"
#include "ops/common/rows.h"
#include "ops/common/torch_internals.h"
#include "ops/norm/job.h"
#include "ops/plan/plan.h"
#include "ops/scaled_dot_product_attention/packed.h"
#include "ops/transformer_layer/masks.h"

namespace leanops::ops::transformer_layer {
namespace {

using plan::In;
using plan::Out;

/// What one sublayer hands to the next.
struct Stream {
  In input;  // of its first GEMM
  In residual;
  at::ScalarType residual_dtype;
};

/// Builds the plan for one call of a layer.
class Pass {
 public:
  /// With a packing, the plan runs on one row of packed sequences. x and memory are padded all the same.
  Pass(const Layer& layer, const at::Tensor& x, const packing::Packing* packing)
      : layer_(layer),
        x_(x),
        packing_(packing),
        batch_first_(layer.batch_first || packing),
        gemm_dtype_(internals::autocast_dtype(x)) {}

  Stream start() {
    const In x = packed(x_, packing_);
    if (!layer_.norm_first) return {x, x, x_.scalar_type()};
    const Out normed = plan_.new_slot();
    plan_.add(plan::LoneNorm{x, norm_options(layer_.self_attention.norm, gemm_dtype_), normed});
    return {normed, x, x_.scalar_type()};
  }

  /// The input of self-attention's last GEMM.
  In attend(const Attention& attention, const Masks& masks, In x) {
    const In qkv = gemm(x, attention.in);
    const plan::AttentionOptions options = attention_options(attention, masks, x_, packing_);
    const Out y = plan_.new_slot();
    plan_.add(plan::FusedQkvAttention{qkv, attention.heads, attention.heads, batch_first_, {}, options, y});
    return y;
  }

  /// The input of cross-attention's last GEMM.
  In attend(const Attention& attention, const Masks& masks, In x, const at::Tensor& memory,
            const packing::Packing* keys) {
    const int64_t width = x_.size(-1);
    const auto [query_weight, other_weights] = split(input(attention.in.weight), 0, width);
    const auto [query_bias, other_biases] =
        attention.in.bias ? split(input(attention.in.bias), 0, width) : std::pair<In, In>();
    const auto [key, value] = split(gemm(packed(memory, keys), other_weights, other_biases), -1, width);
    const In query = gemm(x, query_weight, query_bias);
    const int64_t first = batch_first_ ? 0 : 1;
    const auto heads = [&](In rows, const at::Tensor& like) {
      const attention::HeadLayout layout{attention.heads, layer_.batch_first};
      plan::List<plan::Number> sizes{{layout.batch_of(like).expect_int()},
                                     {layout.length_of(like).expect_int()},
                                     {attention.heads},
                                     {width / attention.heads}};
      if (packing_) sizes[0] = {1}, sizes[1] = {-1};
      if (!batch_first_) std::swap(sizes[0], sizes[1]);
      return permute(reshape(rows, sizes), {first, 2, 1 - first, 3});
    };
    plan::Attention step{heads(query, x_),
                         heads(key, memory),
                         heads(value, memory),
                         {},
                         attention_options(attention, masks, memory, keys),
                         {}};
    step.y = plan_.new_slot();
    plan_.add(step);
    plan::List<plan::Number> rows;
    for (const int64_t size : x_.sizes()) rows.push_back({size});
    if (packing_) rows = {{1}, {-1}, {width}};
    return reshape(permute(step.y, {2 * first, 2 - 2 * first, 1, 3}), rows);
  }

  /// The input of the feed-forward's last GEMM. A function of the user's own ends one plan, and starts the next.
  In activate(Stream& stream) {
    const FeedForward& feed_forward = layer_.feed_forward;
    if (!feed_forward.other_activation) {
      return gemm(stream.input, feed_forward.in, feed_forward.activation, feed_forward.inner_dropout);
    }
    const std::vector<at::Tensor> results = run({gemm(stream.input, feed_forward.in), stream.residual});
    const at::Tensor activated = feed_forward.other_activation(results[0]);
    gemm_dtype_ = internals::autocast_dtype(activated);
    stream.residual = input(results[1]);
    const In x = input(activated);
    if (feed_forward.inner_dropout.p == 0) return x;
    const Out y = plan_.new_slot();
    plan_.add(plan::BiasDropoutAdd{
        x, {}, {}, Activation::kNone, dropout_of(feed_forward.inner_dropout, activated.sizes()), y});
    return y;
  }

  /// Ends a sublayer with its last GEMM. `next` is null at the end of the layer, where the residual is the output.
  Stream end(const Sublayer& sublayer, In x, const Stream& stream, const Sublayer* next) {
    // `+` gives the wider dtype, but the ops give the residual's.
    const at::ScalarType total_dtype = c10::promoteTypes(stream.residual_dtype, gemm_dtype_);
    In residual = stream.residual;
    if (total_dtype != stream.residual_dtype) {
      const Out upcast = plan_.new_slot();
      plan_.add(plan::Cast{residual, total_dtype, upcast});
      residual = upcast;
    }
    if (layer_.norm_first && !next) {
      return {{}, gemm(x, sublayer.out, Activation::kNone, sublayer.dropout, residual), total_dtype};
    }
    const LayerNorm& norm = (layer_.norm_first ? *next : sublayer).norm;
    // A norm that comes first feeds only a GEMM. CUDA's autocast runs any other in float32.
    const bool is_upcast = x_.is_cuda() && internals::is_under_autocast(x_);
    const at::ScalarType dtype = layer_.norm_first ? gemm_dtype_ : is_upcast ? at::kFloat : total_dtype;
    const plan::AddNorm step{gemm(x, input(sublayer.out.weight), {}),
                             input(sublayer.out.bias),
                             residual,
                             dropout_of(sublayer.dropout, x_.sizes()),
                             norm_options(norm, dtype),
                             plan_.new_slot(),
                             plan_.new_slot(),
                             next ? plan_.new_slot() : Out{}};
    plan_.add(step);
    return layer_.norm_first ? Stream{step.for_gemms, step.total, total_dtype}
                             : Stream{step.for_gemms, step.normed, dtype};
  }

  /// Gives zeros at padded positions. Backward raises if a finite gradient other than zero reaches one.
  In unpacked(In x) {
    return packing_ ? take_rows(x, packing_->packed_rows, packing_->padded_rows, /*checks_gradient=*/true) : x;
  }

  /// Runs the steps so far, and starts afresh.
  std::vector<at::Tensor> run(std::initializer_list<In> outputs) {
    for (const In output : outputs) plan_.output(output);
    return std::exchange(plan_, {}).run(std::exchange(inputs_, {}), {}, layer_.saving);
  }

 private:
  In input(const OptionalTensor& tensor) {
    if (!tensor) return {};
    inputs_.push_back(*tensor);
    return plan_.input();
  }

  /// Places a tensor of this size in the whole batch.
  plan::Dropout dropout_of(const Dropout& dropout, at::IntArrayRef size, std::optional<int64_t> batch = {}) {
    plan::Dropout result{dropout.p, {}, dropout.portable, {}, {}};
    if (packing_ && !batch && dropout.p > 0) result.rows = input(packing_->padded_rows);
    if (dropout.shard_count == 1) return result;
    const int64_t dim = batch.value_or(dropout.shard_dim), rank = static_cast<int64_t>(size.size());
    LEANOPS_CHECK_VALUE(dim >= -rank && dim < rank, "distributed.shard_batch", "dim is ", dim, ", but x has ", rank,
                        " dimensions");
    for (int64_t each = 0; each < rank; ++each) {
      const bool is_split = each == (dim + rank) % rank;
      result.global_size.push_back({is_split ? size[each] * dropout.shard_count : size[each]});
      result.global_offset.push_back({is_split ? size[each] * dropout.shard_index : 0});
    }
    return result;
  }

  plan::NormOptions norm_options(const LayerNorm& norm, at::ScalarType dtype) {
    return {input(norm.weight), input(norm.bias), /*centred=*/true, norm.eps, 0, dtype};
  }

  plan::AttentionOptions attention_options(const Attention& attention, const Masks& masks, const at::Tensor& keys,
                                           const packing::Packing* of_keys) {
    const attention::HeadLayout layout{attention.heads, layer_.batch_first};
    const std::array weights{layout.batch_of(x_).expect_int(), attention.heads, layout.length_of(x_).expect_int(),
                             layout.length_of(keys).expect_int()};
    plan::Sequences sequences{};
    if (packing_) {
      sequences = {input(packing_->offsets),
                   input(of_keys->offsets),
                   input(packing_->starts),
                   input(of_keys->starts),
                   {weights[2]},
                   {weights[3]}};
    }
    return {input(masks.attn_mask),
            input(masks.padding),
            dropout_of(attention.weights_dropout, weights, 0),
            {masks.is_causal},
            {},
            {},
            false,
            sequences};
  }

  In gemm(In x, In weight, In bias, Activation activation = Activation::kNone, const plan::Dropout& dropout = {},
          In residual = {}) {
    const Out y = plan_.new_slot();
    plan_.add(plan::Linear{x, {weight}, {bias}, residual, activation, dropout, y});
    return y;
  }

  In gemm(In x, const Affine& affine, Activation activation = Activation::kNone, const Dropout& dropout = {},
          In residual = {}) {
    const In weight = input(affine.weight), bias = input(affine.bias);
    const int64_t width = affine.weight.defined() && affine.weight.dim() > 0 ? affine.weight.size(0) : 0;
    return gemm(x, weight, bias, activation, dropout_of(dropout, with_width(x_.sizes(), width)), residual);
  }

  std::pair<In, In> split(In x, int64_t dim, int64_t at) {
    const plan::Split step{x, dim, at, plan_.new_slot(), plan_.new_slot()};
    plan_.add(step);
    return {step.first, step.second};
  }

  In reshape(In x, const plan::List<plan::Number>& sizes) {
    const Out y = plan_.new_slot();
    plan_.add(plan::Reshape{x, sizes, y});
    return y;
  }

  In packed(const at::Tensor& padded, const packing::Packing* packing) {
    const In x = input(padded);
    return packing ? take_rows(x, packing->padded_rows, packing->packed_rows, /*checks_gradient=*/false) : x;
  }

  In take_rows(In x, const at::Tensor& rows, const at::Tensor& inverse, bool checks_gradient) {
    const plan::TakeRows step{x, input(rows), input(inverse), checks_gradient, plan_.new_slot()};
    plan_.add(step);
    return step.y;
  }

  In permute(In x, const plan::List<int64_t>& dims) {
    const Out y = plan_.new_slot();
    plan_.add(plan::Permute{x, dims, y});
    return y;
  }

  const Layer& layer_;
  const at::Tensor& x_;
  const packing::Packing* packing_;
  bool batch_first_;  // of the plan's tensors
  at::ScalarType gemm_dtype_;
  plan::Plan plan_;
  std::vector<at::Tensor> inputs_;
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

/// A function of the user's may mix tokens, and a table of rows places a shard only along the first dimension.
bool skips_padding(const Layer& layer, const at::Tensor& x) {
  const auto& [name, self, cross, feed_forward, batch_first, norm_first, saving] = layer;
  const auto is_worthwhile = [](const Attention& each) { return each.packing && each.packing->is_worthwhile(); };
  const auto has_rows = [](const Dropout& each) { return each.shard_count == 1 || each.shard_dim == 0 || each.p == 0; };
  return (is_worthwhile(self) || (cross && is_worthwhile(*cross))) && x.dim() == 3 && !feed_forward.other_activation &&
         has_rows(self.dropout) && (!cross || has_rows(cross->dropout)) && has_rows(feed_forward.inner_dropout) &&
         has_rows(feed_forward.dropout);
}

packing::Packing packing_of(const Layer& layer, const Attention& attention, const at::Tensor& keys) {
  if (attention.packing) return *attention.packing;
  const int64_t batch = keys.size(!layer.batch_first), length = keys.size(layer.batch_first);
  return packing::Packing::of(packing::real_spans({}, batch, length), length, layer.batch_first, keys.device());
}

}  // namespace

at::Tensor run(const Layer& layer, const at::Tensor& x, const OptionalTensor& memory) {
  const auto& [name, self, cross, feed_forward, batch_first, norm_first, saving] = layer;
  check_attention(name, self, "the input", x);
  if (cross) check_memory(layer, x, or_undefined(memory));
  check_numbers(name, feed_forward, feed_forward.inner_dropout);
  LEANOPS_CHECK_TYPE(internals::autocast_dtype(x) == internals::autocast_dtype(self.in.weight), name,
                     "the input must be ", dtype_name(self.in.weight.scalar_type()), " like the weights, but got ",
                     dtype_name(x.scalar_type()));
  const Masks own_masks = masks_of(layer, self, x, x);
  const Masks cross_masks = cross ? masks_of(layer, *cross, x, *memory) : Masks{};

  std::optional<packing::Packing> rows, memory_rows;
  if (skips_padding(layer, x)) rows = packing_of(layer, self, x);
  if (rows && cross) memory_rows = packing_of(layer, *cross, *memory);

  Pass pass(layer, x, rows ? &*rows : nullptr);
  const Sublayer& second = cross ? static_cast<const Sublayer&>(*cross) : feed_forward;
  Stream stream = pass.start();
  stream = pass.end(self, pass.attend(self, own_masks, stream.input), stream, &second);
  if (cross) {
    const In attended = pass.attend(*cross, cross_masks, stream.input, *memory, memory_rows ? &*memory_rows : nullptr);
    stream = pass.end(*cross, attended, stream, &feed_forward);
  }
  const In activated = pass.activate(stream);
  return pass.run({pass.unpacked(pass.end(feed_forward, activated, stream, nullptr).residual)})[0];
}

}  // namespace leanops::ops::transformer_layer
