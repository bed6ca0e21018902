#include "autograd/function.h"
#include "ops/common/devices.h"
#include "ops/linear_cross_entropy/args.h"

namespace leanops::autograd {

/// Where forward has given the gradients, backward only rescales them: in place, if nobody else can hold them.
/// Otherwise, and for a second derivative, it makes the logits again.
struct LinearCrossEntropy : DirectFunction<LinearCrossEntropy, ops::linear_cross_entropy::TrainingArgs> {
  using ForwardArgs = ops::linear_cross_entropy::Args;
  using GradientArgs = ops::linear_cross_entropy::GradientArgs;

  struct Saved : ForwardArgs {
    at::Tensor of_x, of_weight, of_bias;
    bool owns_gradients;

    auto fields() { return std::tuple_cat(ForwardArgs::fields(), std::tie(of_x, of_weight, of_bias, owns_gradients)); }
  };

  static at::Tensor record_loss(const ForwardArgs& args) { return record({args})[0]; }

  static Saved saved(const Args& args, const Result& result) {
    const auto& [loss, of_x, of_weight, of_bias] = result;
    return {args, of_x, of_weight, of_bias, !internals::is_watched() && !internals::has_saved_tensor_hooks()};
  }

  static variable_list gradients(const Saved& saved, const variable_list& grads, const Wanted& wanted) {
    const ForwardArgs& forward = saved;
    const GradientArgs args{grads[0], forward, {wanted[0].has_value(), wanted[1].has_value(), wanted[3].has_value()}};
    const bool are_known = saved.of_x.defined() || saved.of_weight.defined() || saved.of_bias.defined();
    if (!are_known || c10::GradMode::is_enabled() || internals::has_tangent(args.grad)) {
      auto [loss, of_x, of_weight, of_bias] = args.outputs();
      return {std::move(of_x), std::move(of_weight), {}, std::move(of_bias)};
    }
    check_with_storage(args);
    const at::Tensor upstream = forward.options.grad_of_rows(args.grad, forward.target);
    const bool overwrites = saved.owns_gradients && !internals::retains_graph() && !internals::is_watched();
    const auto finished = [&](bool is_needed, const at::Tensor& gradient) {
      return is_needed ? times_upstream(gradient, upstream, forward.x.scalar_type(), overwrites) : at::Tensor();
    };
    return {finished(args.needed.x, saved.of_x),
            finished(args.needed.weight, saved.of_weight),
            {},
            finished(args.needed.bias, saved.of_bias)};
  }

 private:
  static at::Tensor times_upstream(const at::Tensor& gradient, const at::Tensor& upstream, at::ScalarType dtype,
                                   bool overwrites) {
    namespace op = ops::linear_cross_entropy;
    if (!is_kernel_readable(gradient) || !is_kernel_readable(upstream)) return op::rescaled(gradient, upstream, dtype);
    const bool is_in_place = overwrites && gradient.scalar_type() == dtype;
    at::Tensor out = is_in_place ? internals::unchecked_alias(gradient)
                                 : at::empty(gradient.sizes(), gradient.options().dtype(dtype));
    if constexpr (kWithCuda) {
      if (out.is_cuda()) op::rescale_on_cuda(gradient.contiguous(), upstream, out);
    }
    if (out.is_cpu()) op::rescale_on_cpu(gradient, upstream, out);
    return out;
  }
};

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<LinearCrossEntropy::ForwardArgs, LinearCrossEntropy::record_loss>(library);
  differentiate<LinearCrossEntropy::GradientArgs>(library);
}

}  // namespace leanops::autograd
