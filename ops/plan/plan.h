#pragma once

// A plan is a list of steps that runs as one autograd node. Captured blocks, converted torch layers and the C++ layers
// all build one. Under a tracer, a transform or a tensor subclass it runs as its steps' ops instead. A step that goes
// to torch, as attention may, ends one node and starts the next.

#include "ops/plan/saving.h"
#include "ops/plan/steps.h"

namespace leanops::ops::plan {

class Plan {
 public:
  /// The slot of the call's next tensor.
  In input();
  Out new_slot();

  /// Checks that the step reads only slots that have been written, and writes only new ones.
  void add(Step step);

  /// The slot's tensor is the call's next result.
  void output(In slot);

  /// A missing operand is undefined.
  std::vector<at::Tensor> run(std::vector<at::Tensor> inputs, at::IntArrayRef numbers = {},
                              Saving saving = Saving::kEach) const;

 private:
  friend class Run;

  static constexpr int kUnwritten = -2, kKept = INT32_MAX;

  std::vector<Step> steps_;
  std::vector<int64_t> inputs_, outputs_;
  std::vector<int> last_steps_;  // that read or write each slot
  std::vector<int64_t> words_;   // all of the above, as numbers
  size_t numbers_ = 0;
  int last_reader_ = -1;  // the last step whose backward may read what earlier steps have computed
};

}  // namespace leanops::ops::plan
