#pragma once

// One call of a plan, as its steps see it.

#include "ops/plan/plan.h"
#include "ops/plan/tape.h"

namespace leanops::ops::plan {

/// A dropout's arguments, as a public op would get them.
struct Draw {
  double p;
  OptionalTensor key;
  std::optional<at::Generator> generator;
  at::SymDimVector global_size, global_offset;
  OptionalTensor rows;

  Window window() const {
    return global_size.empty() ? Window{}
                               : Window{{}, c10::SymIntArrayRef(global_size), c10::SymIntArrayRef(global_offset)};
  }
};

class Run {
 public:
  Run(const Plan& plan, std::vector<at::Tensor> inputs, at::IntArrayRef numbers, Saving saving);

  /// Runs every step, and returns the plan's results. `finish` must follow.
  std::vector<at::Tensor> run_steps();
  Segment finish(bool is_shared = false) { return tape_.finish(slots_, is_shared); }

  /// For each key that has been drawn, whether it was portable.
  const std::vector<bool>& draws() const { return draws_; }

  const at::Tensor& operator[](In operand) const;
  OptionalTensor optional(In operand) const { return if_defined((*this)[operand]); }
  int64_t operator[](Number number) const { return number.code >= -1 ? number.code : numbers_[-2 - number.code]; }
  void set(Out result, at::Tensor tensor);
  bool is_output(Out result) const { return result.slot != kNoSlot && plan_.last_steps_[result.slot] == Plan::kKept; }

  Draw draw_of(const Dropout& dropout) const;
  /// As `mask_for`, so it comes after the step's checks.
  Mask mask(const char* op, const Draw& draw, const at::Tensor& x, c10::SymIntArrayRef size);

  /// Whether steps go on the tape, and not through autograd one by one.
  bool is_direct() const { return is_direct_; }

  /// Whether nothing will read the values of this step's result. It is a GEMM with these factors.
  bool is_unread(std::initializer_list<at::Tensor> factors) const;

  /// A rule that a plan uses also has `by_ops`.
  template <class Rule>
  typename Rule::Result apply(const typename Rule::Args& args) {
    return is_direct_ ? tape_.record<Rule>(args) : Rule::by_ops(args);
  }

  /// For a rule that only a direct run uses.
  template <class Rule>
  typename Rule::Result record(const typename Rule::Args& args) {
    return tape_.record<Rule>(args);
  }

  /// Gives the steps so far their node, so that autograd's ops may read the slots and the tensors `in_flight`.
  void leave_tape(std::initializer_list<at::Tensor> in_flight);

  /// The tensor in this dtype, which is a copy unless it has that already.
  at::Tensor cast(const at::Tensor& x, at::ScalarType dtype);
  at::Tensor reshape(const at::Tensor& x, c10::SymIntArrayRef sizes);
  at::Tensor permute(const at::Tensor& x, at::IntArrayRef dims);

 private:
  const Plan& plan_;
  at::IntArrayRef numbers_;
  Saving saving_;
  int position_ = 0;
  std::vector<at::Tensor> slots_;
  std::vector<bool> draws_;
  bool is_direct_;
  Tape tape_;
};

void run_step(const Linear& step, Run& run);
void run_step(const Linear4Bit& step, Run& run);
void run_step(const BiasDropoutAdd& step, Run& run);
void run_step(const LoneNorm& step, Run& run);
void run_step(const AddNorm& step, Run& run);
void run_step(const Gate& step, Run& run);
void run_step(const Rope& step, Run& run);
void run_step(const Attention& step, Run& run);
void run_step(const FusedQkvAttention& step, Run& run);
void run_step(const Cast& step, Run& run);
void run_step(const TakeRows& step, Run& run);
void run_step(const Reshape& step, Run& run);
void run_step(const Permute& step, Run& run);
void run_step(const Split& step, Run& run);

/// Runs the first step, which is an adapter, and any after it that can share its launches. Returns how many it ran.
size_t run_adapters(c10::ArrayRef<Step> steps, Run& run);

/// The base of a rule that no op has.
template <class RuleArgs, size_t kOutputs = 1>
struct StepRule {
  using Args = RuleArgs;
  using Result = typename Args::Result;
  static constexpr size_t kDifferentiable = kOutputs;

  static Result run(const Args& args) {
    const internals::BelowAutograd guard;
    return args.run();
  }

  static Result by_ops(const Args& args) { return args.definition(); }
};

}  // namespace leanops::ops::plan
