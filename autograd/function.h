#pragma once

// The base of every op's torch::autograd::Function. An op's own Function adds its *rule*, which a plan's tape uses too:
//
//   Saved                             a struct with `fields()`, usually the arguments of its backward op
//   saved(args, result)               that struct, with only what backward needs filled in
//   gradients(saved, grads, wanted)   a gradient for each tensor among the op's arguments, in order
//
// A Function has no forward AD and torch.func refuses it, so those take an op's definition, as do derivatives of a
// backward op.

#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/custom_function.h>

#include "autograd/saving.h"
#include "ops/common/outputs.h"
#include "ops/common/private_op.h"
#include "ops/common/torch_internals.h"

namespace leanops::autograd {

/// For each tensor among an op's arguments, its dtype if this backward pass needs its gradient.
using Wanted = c10::SmallVector<GradDtype, 8>;

template <class Args>
typename Args::Result call_below_autograd(const Args& args) {
  const internals::BelowAutograd guard;
  return call(args);
}

/// One of an op's results, which are a tensor, or a tuple or array of them.
template <class Result>
at::Tensor& output(Result& result, size_t index) {
  if constexpr (std::is_same_v<Result, at::Tensor>) {
    return result;
  } else {
    return *std::apply([](auto&... tensors) { return std::array{&tensors...}; }, result)[index];
  }
}

/// A saved-tensor hook may raise, which is how a checkpoint ends its recomputation. The node is then left holding the
/// tensors that it had yet to save, and any output among those holds the node: a cycle that no collector sees.
template <class Self>
void release_unsaved(const at::Tensor& output) {
  if (!output.defined()) return;
  if (auto* node = dynamic_cast<torch::autograd::CppNode<Self>*>(output.grad_fn().get())) {
    node->ctx_.save_for_backward({});
  }
}

/// The first `kOutputs` of the op's results have gradients. Any but the first may be undefined.
template <class Self, class OpArgs, size_t kOutputs = 1>
struct Function : torch::autograd::Function<Self> {
  using Args = OpArgs;
  using Result = typename Args::Result;
  static constexpr size_t kDifferentiable = kOutputs;

  static Result record(const Args& args) {
    // Autograd is shown only the tensors that need a gradient. A letter for each argument says which, and its dtype.
    c10::SmallVector<at::Tensor, 8> inputs;
    std::string dtypes;
    for_each_tensor(args, [&](const at::Tensor& tensor, size_t /*position*/) {
      const bool is_input = tensor.defined() && tensor.requires_grad();
      if (is_input) inputs.push_back(tensor);
      dtypes += is_input ? static_cast<char>(kFirstDtype + static_cast<int>(tensor.scalar_type())) : kAbsent;
    });
    // The other results leave by a pointer, because compiled autograd refuses `mark_non_differentiable`.
    Result result;
    variable_list outputs;
    try {
      outputs = Self::apply(at::TensorList(inputs), &args, &dtypes, &result);
    } catch (...) {
      for (size_t i = 0; i < kOutputs; ++i) release_unsaved<Self>(output(result, i));
      throw;
    }
    for (size_t i = 0, next = 0; i < kOutputs; ++i) {
      if (output(result, i).defined()) output(result, i) = std::move(outputs[next++]);
    }
    return result;
  }

  static Result run(const Args& args) { return call_below_autograd(args); }

  static variable_list forward(AutogradContext* context, at::TensorList /*inputs*/, const Args* args,
                               std::string* dtypes, Result* result) {
    *result = Self::run(*args);
    save(context, Self::saved(*args, *result));
    context->set_materialize_grads(false);
    variable_list outputs;
    outputs.reserve(kOutputs);
    // A letter for each result follows those of the arguments.
    for (size_t i = 0; i < kOutputs; ++i) {
      if (output(*result, i).defined()) outputs.push_back(output(*result, i));
      *dtypes += output(*result, i).defined() ? kOutput : kAbsent;
    }
    context->saved_data["dtypes"] = std::move(*dtypes);
    return outputs;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const std::string_view letters = context->saved_data["dtypes"].toStringRef();
    const std::string_view dtypes = letters.substr(0, letters.size() - kOutputs);
    Wanted wanted;
    size_t inputs = 0;
    for (const char dtype : dtypes) {
      const bool is_wanted = dtype != kAbsent && context->needs_input_grad(inputs++);
      wanted.push_back(is_wanted ? GradDtype(static_cast<at::ScalarType>(dtype - kFirstDtype)) : std::nullopt);
    }
    variable_list results(inputs + kPointers);
    const auto given = std::find_if(grads.begin(), grads.end(), [](const at::Tensor& grad) { return grad.defined(); });
    if (given == grads.end()) return results;
    variable_list of_results(kOutputs);
    for (size_t i = 0, next = 0; i < kOutputs; ++i) {
      if (letters[dtypes.size() + i] == kOutput) of_results[i] = grads[next++];
    }
    variable_list all = Self::gradients(restore<typename Self::Saved>(context, *given), of_results, wanted);
    for (size_t argument = 0, input = 0; argument < all.size(); ++argument) {
      if (wanted[argument]) results[input] = std::move(all[argument]);
      input += dtypes[argument] != kAbsent;
    }
    return results;
  }

 private:
  static constexpr char kAbsent = '-', kOutput = '+', kFirstDtype = 'A';
  static constexpr size_t kPointers = 3;  // among forward's arguments
};

/// Inference mode keeps torch's ops from autograd even where grad mode has been turned on again.
template <class Args>
bool needs_gradient(const Args& args) {
  return c10::GradMode::is_enabled() && !c10::InferenceMode::is_enabled() &&
         any_tensor(args, [](const at::Tensor& tensor) { return tensor.requires_grad(); });
}

/// Records one autograd node for several calls, which `args.run()` makes. It is no op, so it supports only arguments
/// that `is_direct`.
template <class Self, class Args, size_t kOutputs = 1>
struct DirectFunction : Function<Self, Args, kOutputs> {
  static typename Args::Result run(const Args& args) {
    const internals::BelowAutograd guard;
    return args.run();
  }

  static typename Args::Result record_if_needed(const Args& args) {
    return needs_gradient(args) ? Self::record(args) : run(args);
  }
};

template <class Args, auto kRecorded, auto kWithTangent, auto kUnrecorded = call_below_autograd<Args>>
typename Args::Result by_what_is_needed(const Args& args) {
  if (any_tensor(args, internals::has_tangent)) return kWithTangent(args);
  return needs_gradient(args) ? kRecorded(args) : kUnrecorded(args);
}

/// Registers a private op's derivatives. `kRecorded` handles calls that need a gradient, as a Function's `record` does.
template <class Args, auto kRecorded = by_definition<Args>, auto kUnrecorded = call_below_autograd<Args>>
void differentiate(torch::Library& library) {
  using Key = c10::DispatchKey;
  register_at<Args, by_what_is_needed<Args, kRecorded, by_definition<Args>, kUnrecorded>>(library, Key::Autograd);
  register_at<Args, by_definition<Args>>(library, Key::FuncTorchDynamicLayerFrontMode);
  // The older vmap, behind `is_grads_batched` and `jacobian(vectorize=True)`.
  register_at<Args, by_definition<Args>>(library, Key::Batched);
}

}  // namespace leanops::autograd
