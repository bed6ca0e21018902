#include "autograd/function.h"
#include "ops/common/checks.h"
#include "ops/common/rows.h"
#include "ops/linear/args.h"

namespace leanops::autograd {

using ops::linear::kOp;
using ops::linear::SavedGemm;
using ops::linear::sum_of;
using ops::linear::widest;

struct Linear : DirectFunction<Linear, ops::linear::Args, 4> {
  using Epilogue = ops::bias_dropout_add::BackwardArgs;

  struct Saved : Epilogue {
    SavedGemm gemm;

    auto fields() { return std::tuple_cat(Epilogue::fields(), gemm.fields()); }
  };

  static Saved saved(const Args& args, const Result& result) {
    const auto& [y, z, x, weight] = result;
    Saved saved{Epilogue{{}, {}, {}, args.mask, static_cast<int64_t>(args.activation), {}, {}},
                SavedGemm::of(args.gemm, {x, weight})};
    if (args.keeps_output()) saved.x = y;
    if (z.defined()) {
      saved.x = z;
      // Only a single weight has an activation. Where z holds the bias, that is ReLU, whose slope has no derivative.
      if (!args.gemm_adds_bias()) saved.bias = if_defined(args.biases[0]);
    }
    return saved;
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& wanted) {
    // The arguments are x, the weights, as many biases, and the residual.
    const size_t weights = wanted.size() / 2 - 1;
    const c10::ArrayRef<GradDtype> all(wanted), operands = all.slice(0, 1 + weights);
    variable_list before_bias(2);
    if (grads[0].defined()) {
      saved.grad = grads[0];
      // Offloading may have taken the bias since, and the error must name this op.
      ReferenceOperand(kOp, "the gradient", saved.grad).check_runs_along("bias", saved.bias, -1);
      check_storage(kOp, "bias", or_undefined(saved.bias));
      if (widest(operands)) saved.x_dtype = saved.gemm.dtype();
      saved.bias_dtype = widest(all.slice(1 + weights, weights));
      before_bias = ops::bias_dropout_add::gradients(saved);
    }
    variable_list results = saved.gemm.gradients(sum_of(before_bias[0], grads[1]), {grads[2], grads[3]}, operands);
    for (at::Tensor& bias : saved.gemm.parts_of(before_bias[1])) results.push_back(std::move(bias));
    // The residual's gradient goes on to the user, without the row padding that the loss may have given it.
    const at::Tensor& grad = grads[0];
    const bool is_padded = wanted.back() && grad.defined() && is_direct(grad) && grad.dim() > 1 &&
                           grad.stride(-1) == 1 && grad.size(-1) >= ops::linear::kWide &&
                           grad.stride(-2) > grad.size(-1);
    results.push_back(is_padded ? grad.contiguous() : grad);
    return results;
  }
};

struct LinearThenNorm : DirectFunction<LinearThenNorm, ops::linear::ThenNormArgs, 5> {
  using NormBackward = ops::bias_dropout_add_norm::BackwardArgs;

  struct Saved : NormBackward {
    SavedGemm gemm;

    auto fields() { return std::tuple_cat(NormBackward::fields(), gemm.fields()); }
  };

  static Saved saved(const Args& args, const Result& result) {
    const auto& [normed, total, copy, x, weight, rstd_mean] = result;
    return {NormBackward::after(args.norm, total, rstd_mean), SavedGemm::of(args.gemm, {x, weight})};
  }

  static variable_list gradients(const Saved& saved, const variable_list& grads, const Wanted& wanted) {
    // The arguments are x, the weight, and the norm's own but for its x.
    const c10::ArrayRef<GradDtype> operands = c10::ArrayRef<GradDtype>(wanted).slice(0, 2);
    const GradDtype of_gemm = widest(operands) ? GradDtype(saved.gemm.dtype()) : std::nullopt;
    const std::array of_norm{of_gemm, wanted[2], wanted[3], wanted[4], wanted[5]};
    const NormBackward& norm = saved;
    const variable_list from_norm = ops::bias_dropout_add_norm::gradients(norm, grads[0], grads[1], grads[2], of_norm);
    variable_list results = saved.gemm.gradients(from_norm[0], {grads[3], grads[4]}, operands);
    results.insert(results.end(), from_norm.begin() + 1, from_norm.end());
    return results;
  }
};

}  // namespace leanops::autograd

namespace leanops::ops::linear {

namespace {

using torch::autograd::Node;

/// Whether only views lie between this node and one of `linear`, and `fits` holds for each, that one included.
template <class Predicate>
bool leads_to_linear(Node* node, const Predicate& fits) {
  for (; node != nullptr && fits(*node); node = node->next_edge(0).function.get()) {
    if (typeid(*node) == typeid(torch::autograd::CppNode<autograd::Linear>)) return true;
    if (node->name() != "ViewBackward0") break;
  }
  return false;
}

}  // namespace

int64_t pitch_for_gradient_of(const at::Tensor& result) {
  const int64_t width = result.size(-1);
  if (result.dim() < 2 || width < kWide) return width;
  const int64_t pitch = padded_width(width, row_count(result.sizes()), result.scalar_type(), result.device());
  return pitch != width && leads_to_linear(result.grad_fn().get(), [](const Node&) { return true; }) ? pitch : width;
}

bool gets_next_gradient_unseen() {
  return leads_to_linear(internals::unhooked_next_node(),
                         [](Node& node) { return !internals::exposes_gradients(node); });
}

Args::Result as_one_node(const Args& args) {
  return autograd::Linear::record_if_needed(args);
}

ThenNormArgs::Result as_one_node(const ThenNormArgs& args) {
  return autograd::LinearThenNorm::record_if_needed(args);
}

}  // namespace leanops::ops::linear
