#include "ops/plan/plan.h"

#include <ATen/record_function.h>

#include <cstring>

#include "autograd/plan.h"
#include "ops/common/checks.h"
#include "ops/plan/run.h"

namespace leanops::ops::plan {
namespace {

constexpr const char* kPlan = "plan";

/// Calls `body` on each of the step's fields, and on a list's length and entries in its place.
template <class Body>
void for_each_scalar(Step& step, const Body& body) {
  const auto on_field = [&](auto& field, size_t /*position*/) {
    using Field = std::decay_t<decltype(field)>;
    if constexpr (std::is_same_v<Field, List<In>> || std::is_same_v<Field, List<Number>> ||
                  std::is_same_v<Field, List<int64_t>>) {
      body(field.size());
      for (const auto& entry : field) body(entry);
    } else if constexpr (std::is_same_v<Field, std::optional<double>>) {
      body(field.has_value());
      body(field.value_or(0));
    } else {
      body(field);
    }
  };
  std::visit([&](auto& typed) { for_each_field(typed, on_field); }, step);
}

bool reads_values_in_backward(const Step& step) {
  if (const auto* sum = std::get_if<BiasDropoutAdd>(&step)) return sum->activation != Activation::kNone;
  return !(std::holds_alternative<Cast>(step) || std::holds_alternative<TakeRows>(step) ||
           std::holds_alternative<Reshape>(step) || std::holds_alternative<Permute>(step));
}

std::optional<at::Generator> generator_for(bool portable) {
  return portable ? std::optional(internals::default_cpu_generator()) : std::nullopt;
}

Mask mask_of(const char* op, const Draw& draw, const at::Tensor& x, c10::SymIntArrayRef size) {
  if (!draw.rows) return mask_for(op, x, size, draw.p, /*training=*/true, draw.key, draw.generator, draw.window());
  check_mask_rows(op, size, x.device(), draw.rows);
  const std::vector<c10::SymInt> corner = index_map_of(op, at::SymDimVector(draw.global_size.size(), 1), draw.window());
  Mask mask = mask_for(op, x, size, draw.p, /*training=*/true, draw.key, draw.generator, {});
  if (!mask.drops()) return mask;
  mask.rows = draw.rows;
  if (!corner.empty()) {
    mask.index_map = explicit_index_map({}, size);
    mask.index_map.back() = corner.back();
  }
  return mask;
}

/// A forward pass that has been recorded. Its results are the plan's, and then the lists of its Segment.
struct Forward {
  bool has_run = false;  // Until a signature comes again, it is not worth recording.
  std::unique_ptr<const Recording> recording;
  std::vector<bool> draws;
  at::Tensor backward;
  size_t results = 0, inputs = 0, outputs = 0;

  std::vector<at::Tensor> replay(std::vector<at::Tensor> given, at::Device device, Saving saving) const {
    const at::Tensor on_gpu = *std::find_if(given.begin(), given.end(),
                                            [&](const at::Tensor& x) { return x.defined() && x.device() == device; });
    for (const bool portable : draws) given.push_back(key_for(kPlan, on_gpu, std::nullopt, generator_for(portable)));
    std::vector<at::Tensor> all = recording->replay(std::move(given));
    auto next = std::make_move_iterator(all.begin() + static_cast<int64_t>(results));
    const auto take = [&](size_t count) {
      const auto first = std::exchange(next, next + static_cast<int64_t>(count));
      return variable_list(first, next);
    };
    autograd::attach({backward, take(inputs), take(outputs), take(all.size() - results - inputs - outputs)}, saving);
    all.resize(results);
    return all;
  }
};

/// A recording takes about 20 KB for each of a layer's passes.
SignatureCache<Forward, 1024>& forward_passes() {
  static auto* const cache = new SignatureCache<Forward, 1024>();  // Other threads may outlive a static.
  return *cache;
}

std::vector<at::Tensor> run_and_record(const Plan& plan, const Signature& signature, std::vector<at::Tensor> inputs,
                                       at::IntArrayRef numbers, Saving saving) {
  auto forward = std::make_shared<Forward>();
  std::vector<at::Tensor> results;
  Segment segment;
  {
    Recorder recorder(signature.device, inputs);
    Run run(plan, std::move(inputs), numbers, saving);
    results = run.run_steps();
    segment = run.finish(/*is_shared=*/recorder.is_recording());
    if (saving == Saving::kAsOneLast && !segment.saved.empty()) results = segment.inputs = segment.outputs = {};
    std::vector<at::Tensor> all = results;
    for (const variable_list* list : {&segment.inputs, &segment.outputs, &segment.saved}) {
      all.insert(all.end(), list->begin(), list->end());
    }
    *forward = {true,
                recorder.finish(all, /*shares_versions=*/true),
                run.draws(),
                segment.backward,
                results.size(),
                segment.inputs.size(),
                segment.outputs.size()};
  }
  forward_passes().store(signature, forward);
  autograd::attach(segment, saving);
  return results;
}

}  // namespace

In Plan::input() {
  const Out slot = new_slot();
  last_steps_.back() = -1;
  inputs_.push_back(slot.slot);
  words_.insert(words_.end(), {-1, slot.slot});
  return slot;
}

Out Plan::new_slot() {
  last_steps_.push_back(kUnwritten);
  return {static_cast<int64_t>(last_steps_.size()) - 1};
}

void Plan::add(Step step) {
  const auto position = static_cast<int>(steps_.size());
  const auto note = [&](int64_t slot, bool is_read) {
    words_.push_back(slot);
    if (slot == kNoSlot) return;
    const bool exists = slot >= 0 && slot < static_cast<int64_t>(last_steps_.size());
    LEANOPS_CHECK_VALUE(exists && (last_steps_[slot] != kUnwritten) == is_read, kPlan, "step ", position, " must ",
                        is_read ? "read a slot that has been written" : "write a new slot", ", but got ", slot);
    last_steps_[slot] = std::max(last_steps_[slot], position);
  };
  words_.push_back(static_cast<int64_t>(step.index()));
  for_each_scalar(step, [&](const auto& field) {
    using Field = std::decay_t<decltype(field)>;
    if constexpr (std::is_same_v<Field, In> || std::is_same_v<Field, Out>) {
      note(field.slot, std::is_same_v<Field, In>);
    } else if constexpr (std::is_same_v<Field, Number>) {
      words_.push_back(field.code);
      if (field.code < -1) numbers_ = std::max<size_t>(numbers_, -(field.code + 1));
    } else if constexpr (std::is_same_v<Field, double>) {
      std::memcpy(&words_.emplace_back(), &field, sizeof(double));
    } else {
      words_.push_back(static_cast<int64_t>(field));
    }
  });
  if (reads_values_in_backward(step)) last_reader_ = position;
  steps_.push_back(std::move(step));
}

void Plan::output(In slot) {
  const bool exists = slot.slot >= 0 && slot.slot < static_cast<int64_t>(last_steps_.size());
  LEANOPS_CHECK_VALUE(exists && last_steps_[slot.slot] != kUnwritten, kPlan,
                      "an output must be a slot that has been written, but got ", slot.slot);
  last_steps_[slot.slot] = kKept;
  outputs_.push_back(slot.slot);
  words_.insert(words_.end(), {-2, slot.slot});
}

std::vector<at::Tensor> Plan::run(std::vector<at::Tensor> inputs, at::IntArrayRef numbers, Saving saving) const {
  RECORD_FUNCTION("leanops::plan", c10::ArrayRef<const c10::IValue>());
  LEANOPS_CHECK_VALUE(inputs.size() == inputs_.size() && numbers.size() == numbers_, kPlan, "it takes ", inputs_.size(),
                      " tensors and ", numbers_, " numbers, but got ", inputs.size(), " and ", numbers.size());
  if (std::optional<Signature> signature = Signature::of(inputs)) {
    signature->words.append({static_cast<int64_t>(inputs.size()), saving == Saving::kAsOneLast});
    signature->words.append(numbers.begin(), numbers.end());
    signature->words.append(words_.begin(), words_.end());
    const std::shared_ptr<const Forward> known = forward_passes().find(*signature).value_or(nullptr);
    if (!known) {
      forward_passes().store(*signature, std::make_shared<Forward>());
    } else if (!known->has_run) {
      return run_and_record(*this, *signature, std::move(inputs), numbers, saving);
    } else if (known->recording && known->recording->fits(inputs)) {
      RECORD_FUNCTION("leanops::replay", c10::ArrayRef<const c10::IValue>());
      return known->replay(std::move(inputs), signature->device, saving);
    }
  }
  Run run(*this, std::move(inputs), numbers, saving);
  std::vector<at::Tensor> results = run.run_steps();
  autograd::attach(run.finish(), saving);
  return results;
}

Run::Run(const Plan& plan, std::vector<at::Tensor> inputs, at::IntArrayRef numbers, Saving saving)
    : plan_(plan),
      numbers_(numbers),
      saving_(saving),
      slots_(plan.last_steps_.size()),
      is_direct_(std::all_of(inputs.begin(), inputs.end(),
                             [](const auto& x) { return !x.defined() || leanops::is_direct(x); })) {
  for (size_t i = 0; i < inputs.size(); ++i) slots_[plan.inputs_[i]] = std::move(inputs[i]);
}

std::vector<at::Tensor> Run::run_steps() {
  const auto run_from = [&](const auto& step) -> size_t {
    if constexpr (std::is_same_v<decltype(step), const Lora&>) {
      return run_adapters(c10::ArrayRef(plan_.steps_).slice(position_), *this);
    } else {
      run_step(step, *this);
      return 1;
    }
  };
  while (position_ < static_cast<int>(plan_.steps_.size())) {
    position_ += static_cast<int>(std::visit(run_from, plan_.steps_[position_]));
    for (size_t slot = 0; slot < slots_.size(); ++slot) {
      if (const int last = plan_.last_steps_[slot]; last >= 0 && last < position_) slots_[slot].reset();
    }
  }
  std::vector<at::Tensor> results;
  results.reserve(plan_.outputs_.size());
  for (const int64_t slot : plan_.outputs_) results.push_back(slots_[slot]);
  return results;
}

// A factor's gradient needs a saved tensor, so the recomputation does end with this plan. A selective checkpoint must
// see the ops of its first pass.
bool Run::is_unread(std::initializer_list<at::Tensor> factors) const {
  return saving_ == Saving::kAsOneLast && position_ == plan_.last_reader_ && is_direct_ && !internals::is_watched() &&
         c10::GradMode::is_enabled() &&
         std::any_of(factors.begin(), factors.end(), [](const at::Tensor& x) { return x.requires_grad(); });
}

const at::Tensor& Run::operator[](In operand) const {
  static const at::Tensor kUndefined;
  return operand.is_given() ? slots_[operand.slot] : kUndefined;
}

void Run::set(Out result, at::Tensor tensor) {
  if (result.slot != kNoSlot) slots_[result.slot] = std::move(tensor);
}

Draw Run::draw_of(const Dropout& dropout) const {
  Draw draw{dropout.p, optional(dropout.key), generator_for(dropout.portable), {}, {}, optional(dropout.rows)};
  for (const Number size : dropout.global_size) draw.global_size.emplace_back((*this)[size]);
  for (const Number offset : dropout.global_offset) draw.global_offset.emplace_back((*this)[offset]);
  return draw;
}

Mask Run::mask(const char* op, const Draw& draw, const at::Tensor& x, c10::SymIntArrayRef size) {
  Recorder* recorder = Recorder::current();
  // A replay draws its keys first, and takes them as inputs.
  const at::RecordFunctionGuard unseen(recorder == nullptr && at::isRecordFunctionEnabled());
  Mask mask = mask_of(op, draw, x, size);
  if (recorder == nullptr || !mask.drops() || (draw.key && mask.key->is_same(*draw.key))) return mask;
  if (!mask.key->is_cpu()) recorder->refuse();
  recorder->add_input(*mask.key);
  draws_.push_back(draw.generator.has_value());
  return mask;
}

void Run::leave_tape(std::initializer_list<at::Tensor> in_flight) {
  if (Recorder* recorder = Recorder::current()) recorder->refuse();
  std::vector<at::Tensor> live = slots_;
  live.insert(live.end(), in_flight);
  autograd::attach(tape_.finish(live), saving_);
}

}  // namespace leanops::ops::plan
