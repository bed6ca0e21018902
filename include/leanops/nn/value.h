#pragma once

#include <leanops/export.h>
#include <leanops/nn/options.h>
#include <torch/nn/cloneable.h>

#include <string>

namespace leanops::nn {

/// The device and the dtype default to those of `data`.
class ValueOptions : public ParameterOptions<ValueOptions> {
 public:
  /* implicit */ ValueOptions(at::Tensor data) : data_(std::move(data)) {}

  /// The module takes a copy.
  LEANOPS_OPTION(ValueOptions, at::Tensor, data);
  /// Whether the value starts out of training.
  LEANOPS_OPTION(ValueOptions, bool, frozen) = true;
};

/// A layer with no input, whose output is the parameter `value`.
class LEANOPS_API ValueImpl : public torch::nn::Cloneable<ValueImpl> {
 public:
  explicit ValueImpl(ValueOptions given);

  /// A fresh tensor of shape batch_shape + value.shape.
  at::Tensor forward(at::IntArrayRef batch_shape = {});

  /// Keeps the value out of training.
  void freeze();
  /// Lets the value train: its gradient is the sum over the batch.
  void unfreeze();
  /// Text that `Value::from_json` reads back exactly, in C++ or Python.
  std::string to_json() const;

  void reset() override;
  /// Sets the value back to the data that the module was built from.
  void reset_parameters();
  void pretty_print(std::ostream& stream) const override;

  ValueOptions options;
  at::Tensor value;

 protected:
  // FORWARD_HAS_DEFAULT_ARGS, written out: the macro cannot fill in a call that has no arguments at all.
  template <class, class...>
  friend struct torch::nn::AnyModuleHolder;
  bool _forward_has_default_args() override { return true; }
  unsigned int _forward_num_required_args() override { return 0; }
  std::vector<torch::nn::AnyValue> _forward_populate_default_args(
      std::vector<torch::nn::AnyValue>&& arguments) override;
};

class Value : public torch::nn::ModuleHolder<ValueImpl> {
 public:
  using ModuleHolder::ModuleHolder;
  using Impl = ValueImpl;

  /// Builds a module on the CPU from JSON such as `{"value": [[1, 2], [3, 4]], "precision": "float16"}`.
  LEANOPS_API static Value from_json(const std::string& text);
};

}  // namespace leanops::nn
