#include "autograd/plan.h"

#include <torch/csrc/autograd/function.h>

namespace leanops::autograd {

using ops::plan::Backward;
using ops::plan::owned_by;
using ops::plan::Saving;
using ops::plan::Segment;

namespace {

/// One tensor that stands for all. Its width follows their sizes, for the checkpoint to compare its two passes.
at::Tensor bundled(const variable_list& saved, Saving saving) {
  auto held = std::make_unique<variable_list>();
  int64_t elements = 0;
  for (const at::Tensor& tensor : saved) {
    elements += tensor.numel();
    // An output would hold the node that holds it.
    if (saving != Saving::kNothing) held->push_back(tensor.tensor_data());
  }
  return ops::plan::handle_of(std::move(held), elements);
}

/// For a second derivative, the tensors get back their places in the graph.
variable_list unbundled(const at::Tensor& bundle, const Backward& steps) {
  variable_list saved = owned_by<variable_list>(bundle);
  if (!c10::GradMode::is_enabled()) return saved;
  const auto node = torch::autograd::get_current_node();
  const std::vector<Backward::Source> sources = steps.sources();
  for (size_t i = 0; i < saved.size(); ++i) {
    const auto [input, output] = sources[i];
    if (input == ops::plan::kNoValue && output == ops::plan::kNoValue) continue;
    const auto edge = input == ops::plan::kNoValue ? torch::autograd::Edge(node, output) : node->next_edge(input);
    saved[i] = torch::autograd::make_variable(saved[i], edge);
  }
  return saved;
}

/// What autograd is to save. The context holds the others itself.
variable_list without_held(const Segment& segment, AutogradContext* context) {
  variable_list saved = segment.saved, held;
  for (const int place : owned_by<Backward>(segment.backward).held()) held.push_back(std::exchange(saved[place], {}));
  if (!held.empty()) context->saved_data["held"] = std::move(held);
  return saved;
}

variable_list with_held(const Backward& steps, AutogradContext* context) {
  // Like torch's own nodes, one that has saved nothing may run again.
  const bool has_saved = steps.saved_count() > steps.held().size();
  variable_list saved = has_saved ? context->get_saved_variables() : variable_list(steps.saved_count());
  if (steps.held().empty()) return saved;
  const c10::List<at::Tensor> held = context->saved_data["held"].toTensorList();
  auto next = held.begin();
  for (const int place : steps.held()) saved[place] = *next++;
  return saved;
}

}  // namespace

struct Plan : torch::autograd::Function<Plan> {
  static variable_list forward(AutogradContext* context, at::TensorList /*inputs*/, const Segment* segment,
                               Saving saving) {
    const bool is_bundled = saving != Saving::kEach && !segment->saved.empty();
    context->save_for_backward(is_bundled ? variable_list{bundled(segment->saved, saving)}
                                          : without_held(*segment, context));
    context->set_materialize_grads(false);
    context->saved_data["backward"] = segment->backward;
    context->saved_data["is_bundled"] = is_bundled;
    return segment->outputs;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto& steps = owned_by<Backward>(context->saved_data["backward"].toTensor());
    c10::SmallVector<bool, 32> are_wanted;
    for (size_t input = 0; input < steps.input_count(); ++input) are_wanted.push_back(context->needs_input_grad(input));
    const bool is_bundled = context->saved_data["is_bundled"].toBool();
    variable_list saved = is_bundled ? unbundled(context->get_saved_variables()[0], steps) : with_held(steps, context);
    release_early(context);
    variable_list results = steps.run(std::move(saved), grads, are_wanted);
    results.resize(results.size() + 2);  // for the segment and `saving`
    return results;
  }

 private:
  /// Otherwise all that a layer has saved would last until its last gradient is done, and raise the peak.
  static void release_early(AutogradContext* context) {
    if (internals::retains_graph()) return;
    const auto running = torch::autograd::get_current_node();
    auto* node = dynamic_cast<torch::autograd::CppNode<Plan>*>(running.get());
    // That replaces its saved tensors by those that are waiting to be saved, of which there are none.
    if (node != nullptr && &node->ctx_ == context) node->save_variables_to_ctx();
  }
};

void attach(const Segment& segment, Saving saving) {
  if (saving == Saving::kAsOneLast && !segment.saved.empty()) {
    // The checkpoint's hook takes it, and raises.
    const torch::autograd::SavedVariable last(bundled(segment.saved, saving), /*is_output=*/false);
    TORCH_CHECK(false, "leanops: a checkpoint went on with its recomputation after its last saved tensor");
  }
  if (segment.outputs.empty()) return;
  try {
    Plan::apply(at::TensorList(segment.inputs), &segment, saving);
  } catch (...) {
    release_unsaved<Plan>(segment.outputs[0]);
    throw;
  }
}

}  // namespace leanops::autograd
