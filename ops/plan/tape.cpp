#include "ops/plan/tape.h"

#include <ATen/record_function.h>

#include "ops/bias_dropout_add/args.h"

namespace leanops::ops::plan {
namespace {

bool is_for_our_kernels(const at::Tensor& x) {
  return x.is_cuda() && x.dim() > 0 && is_kernel_readable(x) && !internals::is_watched();
}

/// Autograd gives each gradient its value's dtype before it adds them up.
void accumulate(at::Tensor& sum, at::Tensor gradient, at::ScalarType dtype) {
  if (gradient.scalar_type() != dtype) gradient = cast_copy(gradient, dtype);
  if (!sum.defined()) {
    sum = std::move(gradient);
  } else if (is_for_our_kernels(sum) && is_for_our_kernels(gradient)) {
    sum = call(bias_dropout_add::Args{gradient, std::nullopt, sum, {}, 0});
  } else {
    sum = sum.add(gradient);
  }
}

}  // namespace

at::Tensor cast_copy(const at::Tensor& x, at::ScalarType dtype) {
  if (!is_for_our_kernels(x)) return x.to(dtype, /*non_blocking=*/false, /*copy=*/true);
  // With no stage, the epilogue's backward only rounds.
  return call(bias_dropout_add::BackwardArgs{x, {}, {}, {}, 0, dtype, {}})[0];
}

std::vector<Backward::Source> Backward::sources() const {
  const auto place_in = [](const std::vector<int>& values, int value) {
    const auto found = std::find(values.begin(), values.end(), value);
    return found == values.end() ? kNoValue : static_cast<int>(found - values.begin());
  };
  std::vector<Source> sources;
  sources.reserve(saved_.size());
  for (const int value : saved_) sources.push_back({place_in(inputs_, value), place_in(outputs_, value)});
  return sources;
}

variable_list Backward::run(variable_list saved, const variable_list& grads, c10::ArrayRef<bool> are_wanted) const {
  if (!is_shared || c10::GradMode::is_enabled()) return run_steps(std::move(saved), grads, are_wanted);
  variable_list inputs = std::move(saved);
  inputs.insert(inputs.end(), grads.begin(), grads.end());
  std::optional<Signature> signature = Signature::of(inputs);
  if (!signature) return run_steps(std::move(inputs), grads, are_wanted);
  signature->words.append(are_wanted.begin(), are_wanted.end());
  if (const auto known = recordings_.find(*signature)) {
    if (!*known || !(*known)->fits(inputs)) return run_steps(std::move(inputs), grads, are_wanted);
    RECORD_FUNCTION("leanops::replay_backward", c10::ArrayRef<const c10::IValue>());
    return (*known)->replay(std::move(inputs));
  }
  Recorder recorder(signature->device, inputs);
  variable_list results = run_steps(std::move(inputs), grads, are_wanted);
  // The user may edit each gradient in place, so each counts its own writes.
  recordings_.store(*signature, recorder.finish(results, /*shares_versions=*/false));
  return results;
}

variable_list Backward::run_steps(variable_list saved, const variable_list& grads,
                                  c10::ArrayRef<bool> are_wanted) const {
  std::vector<bool> is_wanted(dtypes_.size());
  const auto wants = [&](int value) { return value != kNoValue && is_wanted[value]; };
  for (size_t i = 0; i < inputs_.size(); ++i) is_wanted[inputs_[i]] = are_wanted[i];
  for (const auto& step : steps_) {
    const bool leads_to_one = std::any_of(step->inputs.begin(), step->inputs.end(), wants);
    for (const int value : step->outputs) {
      if (value != kNoValue) is_wanted[value] = leads_to_one;
    }
  }
  variable_list sums(dtypes_.size());
  for (size_t i = 0; i < outputs_.size(); ++i) {
    if (wants(outputs_[i])) sums[outputs_[i]] = grads[i];
  }
  for (auto each = steps_.rbegin(); each != steps_.rend(); ++each) {
    const BackwardStep& step = **each;
    variable_list upstream;
    for (const int value : step.outputs) upstream.push_back(value == kNoValue ? at::Tensor() : std::move(sums[value]));
    if (std::any_of(upstream.begin(), upstream.end(), [](const at::Tensor& grad) { return grad.defined(); })) {
      Wanted wanted;
      for (const int value : step.inputs) wanted.push_back(wants(value) ? GradDtype(dtypes_[value]) : std::nullopt);
      at::Tensor nothing;
      variable_list results = step.gradients(saved, upstream, wanted, wanted[0] ? sums[step.inputs[0]] : nothing);
      for (size_t i = 0; i < results.size(); ++i) {
        if (wanted[i] && results[i].defined()) accumulate(sums[step.inputs[i]], std::move(results[i]), *wanted[i]);
      }
    }
    saved.resize(step.first_saved);
  }
  variable_list results;
  for (const int value : inputs_) results.push_back(std::move(sums[value]));
  return results;
}

// A newer value may have the address of one that has been freed.
int Tape::find(const at::Tensor& tensor) const {
  if (!tensor.defined() || !tensor.requires_grad()) return kNoValue;
  auto value = static_cast<int>(values_.size()) - 1;
  while (value != kNoValue && values_[value].identity != tensor.unsafeGetTensorImpl()) --value;
  return value;
}

int Tape::add_value(const at::Tensor& tensor, bool is_input) {
  values_.push_back({tensor.unsafeGetTensorImpl(), is_input});
  backward_->dtypes_.push_back(tensor.scalar_type());
  return static_cast<int>(values_.size()) - 1;
}

int Tape::value_of_input(const at::Tensor& tensor) {
  if (const int known = find(tensor); known != kNoValue || !tensor.defined() || !tensor.requires_grad()) return known;
  segment_.inputs.push_back(tensor);
  return backward_->inputs_.emplace_back(add_value(tensor, /*is_input=*/true));
}

// The flag tells later steps what to save. `finish` takes it off again.
int Tape::add_result(const at::Tensor& tensor) {
  if (!tensor.defined()) return kNoValue;
  TORCH_INTERNAL_ASSERT(!tensor.requires_grad(), "a step's results are new tensors");
  tensor.set_requires_grad(true);
  return add_value(tensor, /*is_input=*/false);
}

int Tape::save(at::Tensor tensor) {
  if (!tensor.defined()) return kNoValue;
  variable_list& saved = segment_.saved;
  const auto place =
      std::find_if(saved.begin(), saved.end(), [&](const auto& x) { return x.is_same(tensor); }) - saved.begin();
  if (place == static_cast<int64_t>(saved.size())) saved.push_back(std::move(tensor));
  return static_cast<int>(place);
}

Segment Tape::finish(at::TensorList live, bool is_shared) {
  if (values_.empty()) return {};
  for (const at::Tensor& tensor : segment_.saved) backward_->saved_.push_back(find(tensor));
  for (const at::TensorList tensors : {live, at::TensorList(segment_.saved)}) {
    for (const at::Tensor& tensor : tensors) {
      const int value = find(tensor);
      if (value == kNoValue || values_[value].is_input) continue;
      tensor.set_requires_grad(false);
      segment_.outputs.push_back(tensor);
      backward_->outputs_.push_back(value);
    }
  }
  backward_->is_shared = is_shared;
  segment_.backward = handle_of(std::exchange(backward_, std::make_unique<Backward>()));
  values_.clear();
  return std::exchange(segment_, {});
}

}  // namespace leanops::ops::plan
