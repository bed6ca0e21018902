// How a converted Python layer describes itself. The lists run through the sublayers in order: self-attention,
// cross-attention if there is a memory, and the feed-forward.

#include "ops/common/checks.h"
#include "ops/common/epilogue.h"
#include "ops/common/public_op.h"
#include "ops/transformer_layer/layer.h"

namespace leanops::ops::transformer_layer {
namespace {

constexpr const char* kOp = "convert";

/// Hands out a list's entries in order.
template <class List>
class Entries {
 public:
  Entries(const char* name, const List& list, size_t count) : list_(list) {
    LEANOPS_CHECK_VALUE(list.size() == count, kOp, name, " must have ", count, " entries, but got ", list.size());
  }

  typename List::value_type next() { return list_[position_++]; }

 private:
  const List& list_;
  size_t position_ = 0;
};

/// For each sublayer: the weight and bias of its first GEMM, of its last, and of its norm; that norm's eps; and for
/// its inner and its last dropout, a rate and four numbers, in the order of `Dropout`. For each attention: its mask and
/// padding, its heads, and whether it is causal.
at::Tensor private_op(const at::Tensor& x, const OptionalTensor& memory,
                      const c10::List<OptionalTensor>& all_parameters, at::ArrayRef<double> all_eps,
                      at::ArrayRef<double> all_rates, at::IntArrayRef all_draws,
                      const c10::List<OptionalTensor>& all_masks, at::IntArrayRef all_heads,
                      const c10::List<bool>& all_causal, std::string_view activation, bool batch_first,
                      bool norm_first) {
  const size_t attentions = memory ? 2 : 1, sublayers = attentions + 1;
  Entries parameters("parameters", all_parameters, 6 * sublayers), masks("masks", all_masks, 2 * attentions);
  Entries eps("eps", all_eps, sublayers), rates("rates", all_rates, 2 * sublayers);
  Entries draws("draws", all_draws, 8 * sublayers), heads("heads", all_heads, attentions);
  Entries causal("is_causal", all_causal, attentions);

  // Braces evaluate their entries in order.
  const auto affine = [&] { return Affine{or_undefined(parameters.next()), parameters.next()}; };
  const auto dropout = [&] {
    return Dropout{rates.next(), draws.next() != 0, draws.next(), draws.next(), draws.next()};
  };
  const auto sublayer = [&] { return Sublayer{affine(), dropout(), {affine(), eps.next()}}; };
  const auto attention = [&] {
    const Affine in = affine();
    const Dropout inner = dropout();
    return Attention{sublayer(), in, heads.next(), inner, masks.next(), masks.next(), causal.next()};
  };
  const auto feed_forward = [&] {
    const Affine in = affine();
    const Dropout inner = dropout();
    return FeedForward{sublayer(), in, checked_activation(kOp, activation), {}, inner};
  };
  return run(
      {kOp, attention(), memory ? std::optional(attention()) : std::nullopt, feed_forward(), batch_first, norm_first},
      x, memory);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_random(library,
                "_transformer_layer(Tensor x, Tensor? memory, Tensor?[] parameters, float[] eps, float[] rates, "
                "int[] draws, Tensor?[] masks, int[] heads, bool[] is_causal, str activation, bool batch_first, "
                "bool norm_first) -> Tensor",
                TORCH_FN(private_op));
}

}  // namespace leanops::ops::transformer_layer
