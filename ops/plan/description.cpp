// `torch.classes.leanops._Plan`, which python/leanops/_plans.py describes.

#include "ops/plan/description.h"

#include <torch/custom_class.h>

#include "ops/plan/plan.h"

namespace leanops::ops::plan {
namespace {

template <size_t kIndex = 0>
Step step_named(std::string_view name, c10::ArrayRef<c10::IValue> fields) {
  if constexpr (kIndex == std::variant_size_v<Step>) {
    LEANOPS_CHECK_VALUE(false, "plan", "there is no step ", name);
  } else {
    using Kind = std::variant_alternative_t<kIndex, Step>;
    return name == Kind::kName ? Step(described<Kind>(fields)) : step_named<kIndex + 1>(name, fields);
  }
}

struct DescribedPlan : torch::CustomClassHolder {
  /// Each step is a tuple of its name and its fields.
  DescribedPlan(const std::vector<bool>& are_inputs, const c10::IValue& steps, const std::vector<int64_t>& outputs) {
    for (const bool is_input : are_inputs) is_input ? plan.input() : In(plan.new_slot());
    for (const c10::IValue& step : steps.toTupleRef().elements()) {
      const c10::ArrayRef<c10::IValue> entries = step.toTupleRef().elements();
      plan.add(step_named(entries.at(0).toStringView(), entries.slice(1)));
    }
    for (const int64_t slot : outputs) plan.output({slot});
  }

  std::vector<at::Tensor> run(std::vector<at::Tensor> inputs, const std::vector<int64_t>& numbers, int64_t saving) {
    return plan.run(std::move(inputs), numbers, checked_saving(saving));
  }

  Plan plan;
};

[[maybe_unused]] const auto plan_class =
    torch::class_<DescribedPlan>("leanops", "_Plan")
        .def(torch::init(
            [](const c10::List<bool>& are_inputs, const c10::IValue& steps, const std::vector<int64_t>& outputs) {
              return c10::make_intrusive<DescribedPlan>(are_inputs.vec(), steps, outputs);
            }))
        .def("run", &DescribedPlan::run);

}  // namespace
}  // namespace leanops::ops::plan
