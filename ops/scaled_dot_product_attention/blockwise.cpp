#include "ops/scaled_dot_product_attention/blockwise.h"

#include <ATen/ops/zeros.h>

#include <numeric>

#include "ops/scaled_dot_product_attention/definition.h"

namespace leanops::ops::attention {
namespace {

/// A block's weights and upcast operands take this much: enough to fill a GPU, or a CPU's cache. Backward holds five
/// times as much.
int64_t most_bytes_on(at::Device device) {
  return int64_t{device.is_cpu() ? 1 : 128} << 20;
}

/// A box of the weights, with all the keys that its queries can see.
class Block {
 public:
  explicit Block(const Args& args)
      : args_(args), start_(args.query.dim() - 1, 0), size_(args.query.sizes().slice(0, args.query.dim() - 1)) {}

  /// Calls `body(block)` on each part of this one, in order, cutting `dim` and if need be the later dimensions.
  template <class Body>
  void cut(int64_t dim, const Body& body) const {  // NOLINT(misc-no-recursion): once for each dimension
    const int64_t length = size_[dim], step = step_along(dim);
    for (Block part = *this; part.start_[dim] < length; part.start_[dim] += step) {
      part.size_[dim] = std::min(step, length - part.start_[dim]);
      dim == queries_dim() || part.bytes() <= most_bytes_on(args_.query.device()) ? body(part)
                                                                                  : part.cut(dim + 1, body);
    }
  }

  int64_t first_query() const { return start_.back(); }

  at::Tensor queries_of(const at::Tensor& tensor) const {
    return heads_of(tensor).narrow(-2, first_query(), size_.back());
  }
  at::Tensor keys_of(const at::Tensor& tensor) const { return heads_of(tensor).narrow(-2, 0, keys()); }

  /// Returns this block's part of a tensor that broadcasts to the weights.
  at::Tensor weights_of(const at::Tensor& tensor) const {
    return (tensor.size(-2) == 1 ? heads_of(tensor) : queries_of(tensor)).slice(-1, 0, keys());
  }

  /// Narrows a copy of the call to this block.
  void narrow(Args& part) const {
    part.query = queries_of(args_.query);
    part.key = keys_of(args_.key);
    part.value = keys_of(args_.value);
    if (args_.attn_mask) part.attn_mask = weights_of(*args_.attn_mask);
    if (args_.padding) part.padding = weights_of(*args_.padding);
    if (args_.real_keys) part.real_keys = weights_of(*args_.real_keys);
    part.mask.index_map = explicit_index_map(args_.mask.index_map, args_.weights_shape());
    for (size_t dim = 0; dim < start_.size(); ++dim)
      part.mask.index_map.back() += part.mask.index_map[dim] * start_[dim];
  }

 private:
  int64_t queries_dim() const { return static_cast<int64_t>(size_.size()) - 1; }

  int64_t keys() const {
    return args_.is_causal ? std::min(args_.key.size(-2), first_query() + size_.back()) : args_.key.size(-2);
  }

  int64_t bytes(bool with_keys = true) const {
    const int64_t heads = c10::multiply_integers(size_.begin(), size_.end() - 1), keys = args_.key.size(-2);
    const int64_t widths = args_.query.size(-1) + args_.value.size(-1);
    const int64_t numbers = heads * (size_.back() * (keys + widths) + (with_keys ? keys * widths : 0));
    return numbers * static_cast<int64_t>(c10::elementSize(compute_dtype(args_.query)));
  }

  int64_t step_along(int64_t dim) const {
    // Fewer queries take no fewer keys.
    const int64_t each = bytes(/*with_keys=*/dim != queries_dim()) / std::max<int64_t>(size_[dim], 1);
    const int64_t step = std::max<int64_t>(most_bytes_on(args_.query.device()) / std::max<int64_t>(each, 1), 1);
    const int64_t heads = args_.query.size(-3);
    if (dim != queries_dim() - 1 || step >= heads) return step;
    // Whole groups of heads, or else one head at a time.
    const int64_t group = std::lcm(heads / args_.key.size(-3), heads / args_.value.size(-3));
    return step < group ? 1 : step / group * group;
  }

  /// Each of the tensor's sizes before the last two divides the weights'.
  at::Tensor heads_of(at::Tensor tensor) const {
    for (int64_t dim = 0; dim < queries_dim(); ++dim) {
      if (size_[dim] == args_.query.size(dim)) continue;
      const int64_t group = args_.query.size(dim) / tensor.size(dim);
      tensor = tensor.narrow(dim, start_[dim] / group, (size_[dim] + group - 1) / group);
    }
    return tensor;
  }

  const Args& args_;
  at::DimVector start_, size_;  // along each dimension of the weights but the last
};

/// A gradient that several blocks add to, in the compute dtype.
class Sums {
 public:
  Sums(const at::Tensor& gradient, at::ScalarType dtype) : gradient_(gradient) {
    if (!gradient.defined()) return;
    sums_ = gradient.scalar_type() == dtype ? gradient.zero_()
                                            : at::zeros(gradient.sizes(), gradient.options().dtype(dtype));
  }

  const at::Tensor& operator*() const { return sums_; }

  void finish() const {
    if (!sums_.is_same(gradient_)) gradient_.copy_(sums_);
  }

 private:
  at::Tensor gradient_, sums_;
};

void forward_by_blocks(const Args& args, const at::Tensor& output) {
  Block(args).cut(0, [&](const Block& block) {
    Args part = args;
    block.narrow(part);
    block.queries_of(output).copy_(attend(part, block.first_query()));
  });
}

void backward_by_blocks(const BackwardArgs& args, const Gradients& out) {
  const at::ScalarType dtype = compute_dtype(args.query);
  const Sums key(out.key, dtype), value(out.value, dtype), attn_mask(out.attn_mask, dtype);
  Block(args).cut(0, [&](const Block& block) {
    BackwardArgs part = args;
    block.narrow(part);
    part.grad = block.queries_of(args.grad);
    const Gradients own = attend_backward(part, block.first_query());
    if (own.query.defined()) block.queries_of(out.query).copy_(own.query);
    if (own.key.defined()) block.keys_of(*key).add_(own.key);
    if (own.value.defined()) block.keys_of(*value).add_(own.value);
    if (own.attn_mask.defined()) block.weights_of(*attn_mask).add_(own.attn_mask);
  });
  for (const Sums* sums : {&key, &value, &attn_mask}) sums->finish();
}

}  // namespace

void blockwise_forward(const Args& args, const Args::Result& out) {
  const auto& [output, logsumexp] = out;
  logsumexp.zero_();  // A block holds whole rows of weights, so backward needs no logsumexp.
  if (!args.sequences.are_given()) return forward_by_blocks(args, output);
  const PaddedBatch batch(args);
  const Args padded = padded_call(args, batch);
  const at::Tensor padded_output = std::get<0>(padded.allocate());
  forward_by_blocks(padded, padded_output);
  output.copy_(batch.queries.packed(padded_output));
}

void blockwise_backward(const BackwardArgs& args, const Gradients& out) {
  if (!args.sequences.are_given()) return backward_by_blocks(args, out);
  const PaddedBatch batch(args);
  const BackwardArgs padded = padded_call(args, batch);
  const Gradients all{gradient_like(padded.query, args.query_dtype), gradient_like(padded.key, args.key_dtype),
                      gradient_like(padded.value, args.value_dtype), out.attn_mask};
  backward_by_blocks(padded, all);
  if (out.query.defined()) out.query.copy_(batch.queries.packed(all.query));
  if (out.key.defined()) out.key.copy_(batch.keys.packed(all.key));
  if (out.value.defined()) out.value.copy_(batch.keys.packed(all.value));
}

}  // namespace leanops::ops::attention
