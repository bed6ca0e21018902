#pragma once

// Runs steps below autograd, and notes what their backward needs, so that they can all become one autograd node.
//
// A *rule* is what an op's Function adds to autograd/function.h: `run`, `saved` and `gradients`. The tape knows each
// tensor that needs a gradient by its identity, as a numbered *value*. Those that it saves become further outputs of
// the node, which nobody else sees, so that a second derivative flows back through them.

#include <set>

#include "autograd/function.h"
#include "ops/plan/handle.h"
#include "ops/plan/replay.h"

namespace leanops::ops::plan {

using autograd::variable_list;
using autograd::Wanted;

constexpr int kNoValue = -1;

/// One step's part of backward. It holds no tensor.
struct BackwardStep {
  virtual ~BackwardStep() = default;

  /// `pending` is the gradient that its first input has so far. A step that adds that to its own takes it.
  virtual variable_list gradients(at::TensorList all_saved, const variable_list& grads, const Wanted& wanted,
                                  at::Tensor& pending) const = 0;

  c10::SmallVector<int, 8> inputs, outputs;  // values
  c10::SmallVector<int, 8> saved;            // places among the node's saved tensors
  int first_saved = 0;                       // Earlier steps need none of those from this place on.
};

/// What a node runs. Nodes of one signature share it.
class Backward {
 public:
  /// The gradients of the node's inputs. It lets go of each saved tensor once it is done with it.
  variable_list run(variable_list saved, const variable_list& grads, c10::ArrayRef<bool> are_wanted) const;

  size_t input_count() const { return inputs_.size(); }
  size_t saved_count() const { return saved_.size(); }
  /// The places, among the saved tensors, of those of rules that are `kHeldAsTheyAre`.
  const std::set<int>& held() const { return held_; }

  /// For each saved tensor, which of the node's inputs or outputs it is, if any.
  struct Source {
    int input = kNoValue, output = kNoValue;
  };
  std::vector<Source> sources() const;

  bool is_shared = false;  // and so worth recording

 private:
  friend class Tape;

  variable_list run_steps(variable_list saved, const variable_list& grads, c10::ArrayRef<bool> are_wanted) const;

  std::vector<std::unique_ptr<const BackwardStep>> steps_;
  std::vector<at::ScalarType> dtypes_;  // of each value
  std::vector<int> inputs_, outputs_;   // the node's values
  std::vector<int> saved_;              // the value of each saved tensor
  std::set<int> held_;
  mutable SignatureCache<Recording, 8> recordings_;
};

/// All that an autograd node is made of.
struct Segment {
  at::Tensor backward;  // a handle, or undefined if nothing needs a gradient
  variable_list inputs, outputs, saved;
};

/// Calls `body(tensor)` on each place that can hold one, which it may change.
template <class Saved, class Body>
void for_each_place(Saved& saved, const Body& body) {
  for_each_field(saved, [&](auto& field, size_t /*position*/) {
    using Field = std::decay_t<decltype(field)>;
    if constexpr (std::is_same_v<Field, at::Tensor>) {
      body(field);
    } else if constexpr (std::is_same_v<Field, OptionalTensor>) {
      at::Tensor tensor = std::exchange(field, std::nullopt).value_or(at::Tensor());
      body(tensor);
      if (tensor.defined()) field = std::move(tensor);
    } else if constexpr (std::is_same_v<Field, Tensors>) {
      for (at::Tensor& tensor : field) body(tensor);
    }
  });
}

template <class Rule>
class BackwardOf : public BackwardStep {
 public:
  using Saved = typename Rule::Saved;

  explicit BackwardOf(Saved blank) : blank(std::move(blank)) {}

  variable_list gradients(at::TensorList all_saved, const variable_list& grads, const Wanted& wanted,
                          at::Tensor& pending) const override {
    Saved filled = blank;
    const int* next = saved.begin();
    for_each_place(filled, [&](at::Tensor& tensor) {
      if (const int place = *next++; place != kNoValue) tensor = all_saved[place];
    });
    if constexpr (autograd::kHasMask<Saved>) {
      const auto given = std::find_if(grads.begin(), grads.end(), [](const at::Tensor& x) { return x.defined(); });
      if (filled.mask.key) filled.mask.key = key_beside(*given, *filled.mask.key);
    }
    if constexpr (std::is_invocable_v<decltype(Rule::gradients), Saved, variable_list, Wanted, at::Tensor*>) {
      return Rule::gradients(std::move(filled), grads, wanted, &pending);
    } else {
      return Rule::gradients(std::move(filled), grads, wanted);
    }
  }

  Saved blank;
};

/// Whether what the rule saves goes past autograd's hooks and version checks. None of it may need a gradient.
template <class Rule>
constexpr bool kHeldAsTheyAre = false;

class Tape {
 public:
  template <class Rule>
  typename Rule::Result record(const typename Rule::Args& args) {
    typename Rule::Result result = Rule::run(args);
    if (!autograd::needs_gradient(args)) return result;
    auto step = std::make_unique<BackwardOf<Rule>>(Rule::saved(args, result));
    for_each_tensor(args, [&](const at::Tensor& x, size_t /*position*/) { step->inputs.push_back(value_of_input(x)); });
    for (size_t i = 0; i < Rule::kDifferentiable; ++i) step->outputs.push_back(add_result(autograd::output(result, i)));
    step->first_saved = static_cast<int>(segment_.saved.size());
    for_each_place(step->blank, [&](at::Tensor& x) { step->saved.push_back(save(std::exchange(x, {}))); });
    for (const int place : step->saved) {
      if (kHeldAsTheyAre<Rule> && place != kNoValue) backward_->held_.insert(place);
    }
    backward_->steps_.push_back(std::move(step));
    return result;
  }

  /// Ends the segment, and starts another. `live` has every result that is still to be read.
  Segment finish(at::TensorList live, bool is_shared = false);

 private:
  struct Value {
    const c10::TensorImpl* identity;
    bool is_input;
  };

  int find(const at::Tensor& tensor) const;
  int add_value(const at::Tensor& tensor, bool is_input);
  int value_of_input(const at::Tensor& tensor);
  int add_result(const at::Tensor& tensor);
  int save(at::Tensor tensor);

  std::unique_ptr<Backward> backward_ = std::make_unique<Backward>();
  Segment segment_;
  std::vector<Value> values_;
};

/// x in another dtype, or a copy of it. On a GPU it is a launch of ours, and so can be replayed.
at::Tensor cast_copy(const at::Tensor& x, at::ScalarType dtype);

}  // namespace leanops::ops::plan
