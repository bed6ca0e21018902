#include "autograd/linear.h"

#include "ops/common/checks.h"

namespace leanops::autograd {

using ops::gemm::sum_of;
using ops::gemm::widest;
using ops::linear::kOp;

Linear::Saved Linear::saved(const Args& args, const Result& result) {
  const auto& [y, z, x, weight] = result;
  const auto activation = static_cast<int64_t>(args.activation);
  // Only a single weight has an activation.
  const OptionalTensor bias = z.defined() && !args.gemm_adds_bias() ? if_defined(args.biases[0]) : std::nullopt;
  return {Epilogue{{}, if_defined(args.keeps_output() ? y : z), bias, args.mask, activation, {}, {}},
          ops::gemm::SavedGemm::of(args.gemm, {x, weight})};
}

variable_list Linear::gradients(Saved saved, const variable_list& grads, const Wanted& wanted, at::Tensor* pending) {
  // The arguments are x, the weights, as many biases, and the residual.
  const size_t weights = wanted.size() / 2 - 1;
  const c10::ArrayRef<GradDtype> all(wanted), operands = all.slice(0, 1 + weights);
  const GradDtype bias_dtype = widest(all.slice(1 + weights, weights));
  variable_list before_bias(2);
  if (grads[0].defined()) {
    saved.grad = grads[0];
    // Offloading may have taken the bias since, and the error must name this op.
    ReferenceOperand(kOp, "the gradient", saved.grad).check_runs_along("bias", saved.bias, -1);
    check_storage(kOp, "bias", or_undefined(saved.bias));
    if (widest(operands)) saved.x_dtype = saved.gemm.dtype();
    saved.bias_dtype = bias_dtype;
    before_bias = ops::bias_dropout_add::gradients(saved);
    saved.x.reset();
  }
  // A second derivative comes by way of the activation's input, which holds the bias unless that was saved.
  if (grads[1].defined() && !saved.bias)
    before_bias[1] = sum_of(before_bias[1], summed_along(grads[1], -1, bias_dtype));
  const at::Tensor of_gemm = sum_of(before_bias[0], grads[1]);
  variable_list results = saved.gemm.gradients(of_gemm, {grads[2], grads[3]}, operands, pending);
  for (at::Tensor& bias : saved.gemm.parts_of(before_bias[1])) results.push_back(std::move(bias));
  results.push_back(grads[0]);
  return results;
}

}  // namespace leanops::autograd
