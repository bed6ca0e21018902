#include "ops/plan/recorder.h"

#include <ATen/record_function.h>

#include <cstring>
#include <set>
#include <string_view>

#include "ops/common/keys.h"
#include "ops/common/torch_internals.h"

namespace leanops::ops::plan {
namespace {

thread_local Recorder* active_recorder = nullptr;

/// Whether the op launches nothing, but by way of other ops or of launches that report themselves.
bool launches_nothing(std::string_view op) {
  static const std::set<std::string_view> kOps = {"aten::_reshape_alias",
                                                  "aten::_unsafe_view",
                                                  "aten::alias",
                                                  "aten::as_strided",
                                                  "aten::contiguous",
                                                  "aten::empty_like",
                                                  "aten::expand",
                                                  "aten::narrow",
                                                  "aten::permute",
                                                  "aten::reshape",
                                                  "aten::select",
                                                  "aten::slice",
                                                  "aten::split_with_sizes",
                                                  "aten::t",
                                                  "aten::to",
                                                  "aten::transpose",
                                                  "aten::unsafe_split_with_sizes",
                                                  "aten::unsqueeze",
                                                  "aten::view"};
  return op.rfind("leanops::", 0) == 0 || kOps.count(op) > 0;
}

void after_op(const at::RecordFunction& op, at::ObserverContext* /*context*/) {
  if (active_recorder == nullptr) return;
  const std::string_view name = op.name();
  if ((name == "aten::empty" || name == "aten::empty_strided") && !op.outputs().empty()) {
    active_recorder->add_allocation(op.outputs()[0].toTensor());
  } else if (!launches_nothing(name)) {
    active_recorder->refuse();
  }
}

bool are_equal(const math::Key& first, const math::Key& second) {
  return std::memcmp(&first, &second, sizeof(math::Key)) == 0;
}

}  // namespace

Recorder::Recorder(at::Device device, at::TensorList inputs)
    : recording_(std::make_unique<Recording>()),
      outer_(std::exchange(active_recorder, this)),
      callback_(at::addThreadLocalCallback(
          at::RecordFunctionCallback(nullptr, after_op).needsOutputs(true).scopes({at::RecordScope::FUNCTION}))),
      had_callbacks_(at::isRecordFunctionEnabled()) {
  at::enableRecordFunction(true);
  recording_->device_ = device;
  for (const at::Tensor& input : inputs) add_input(input);
}

Recorder::~Recorder() {
  at::enableRecordFunction(had_callbacks_);
  at::removeCallback(callback_);
  active_recorder = outer_;
}

Recorder* Recorder::current() {
  return active_recorder;
}

void Recorder::add_input(const at::Tensor& input) {
  if (!recording_) return;
  const auto position = static_cast<int>(inputs_.size());
  inputs_.push_back({decltype(Input::identity)(input.getIntrusivePtr()), std::nullopt});
  if (!input.defined()) return;
  if (input.is_cpu()) {
    const math::Key key = read_key(input);
    // A launch could have its key from either.
    const auto is_twin = [&](const Input& other) { return other.key && are_equal(*other.key, key); };
    if (std::any_of(inputs_.begin(), inputs_.end(), is_twin)) return refuse();
    inputs_.back().key = key;
    return;
  }
  const auto* start = static_cast<const std::byte*>(input.const_data_ptr());
  const size_t bytes = internals::bytes_reached(input) - input.storage_offset() * input.itemsize();
  for (size_t i = 0; i < starts_.size(); ++i) {
    const Recording::Buffer& other = recording_->buffers_[i];
    if (start < starts_[i] + other.bytes && starts_[i] < start + bytes) {
      recording_->overlaps_.push_back({other.input, position, start - starts_[i]});
    }
  }
  add_buffer(start, bytes, position);
}

void Recorder::add_allocation(const at::Tensor& fresh) {
  if (!recording_) return;
  if (fresh.device() != recording_->device_) return refuse();
  recording_->allocator_ = fresh.storage().allocator();
  add_buffer(fresh.storage().data(), fresh.storage().nbytes(), Recording::kNone);
}

void Recorder::add_buffer(const void* start, size_t bytes, int input) {
  recording_->buffers_.push_back({input, bytes});
  starts_.push_back(static_cast<const std::byte*>(start));
  last_launches_.push_back(Recording::kNone);
}

// A newer buffer may have the memory of an older one that has been freed.
std::optional<Recording::Pointer> Recorder::find(const void* pointer) const {
  const auto* address = static_cast<const std::byte*>(pointer);
  for (auto i = static_cast<int>(starts_.size()) - 1; i >= 0; --i) {
    if (address >= starts_[i] && address < starts_[i] + recording_->buffers_[i].bytes) {
      return Recording::Pointer{0, i, static_cast<size_t>(address - starts_[i])};
    }
  }
  return std::nullopt;
}

void Recorder::add_launch(const void* args, size_t bytes, const Pointers& pointers,
                          std::function<void(const void*)> run) {
  if (!recording_) return;
  const auto* first = static_cast<const std::byte*>(args);
  Recording::Launch launch{{first, first + bytes}, std::move(run), {}, {}, {}};
  for (const size_t place : pointers.of_pointers) {
    const void* pointer = *reinterpret_cast<const void* const*>(first + place);
    if (pointer == nullptr) continue;
    const std::optional<Recording::Pointer> found = find(pointer);
    if (!found) return refuse();
    launch.pointers.push_back({place, found->buffer, found->offset});
    last_launches_[found->buffer] = static_cast<int>(recording_->launches_.size());
  }
  for (const size_t place : pointers.of_keys) {
    const auto& key = *reinterpret_cast<const math::Key*>(first + place);
    const auto is_source = [&](const Input& input) { return input.key && are_equal(*input.key, key); };
    if (const auto source = std::find_if(inputs_.begin(), inputs_.end(), is_source); source != inputs_.end()) {
      launch.keys.push_back({place, static_cast<int>(source - inputs_.begin())});
    } else if (!are_equal(key, {})) {
      return refuse();
    }
  }
  recording_->launches_.push_back(std::move(launch));
}

bool Recorder::add_result(at::TensorList results, size_t position) {
  const at::Tensor& tensor = results[position];
  Recording::Result& result = recording_->results_.emplace_back();
  if (!tensor.defined()) return true;
  for (size_t i = 0; i < position; ++i) {
    if (!results[i].is_same(tensor)) continue;
    result.earlier = static_cast<int>(i);
    return true;
  }
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (inputs_[i].identity.lock() != tensor.getIntrusivePtr()) continue;
    result.input = static_cast<int>(i);
    for (size_t buffer = 0; buffer < starts_.size(); ++buffer) {
      if (recording_->buffers_[buffer].input == result.input) last_launches_[buffer] = Recording::kNone;
    }
    return true;
  }
  const std::optional<Recording::Pointer> found = tensor.is_cpu() ? std::nullopt : find(tensor.const_data_ptr());
  if (!found) return false;
  result.buffer = found->buffer;
  result.dtype = tensor.scalar_type();
  result.offset = found->offset;
  result.sizes.assign(tensor.sizes().begin(), tensor.sizes().end());
  result.strides.assign(tensor.strides().begin(), tensor.strides().end());
  // A replay allocates only what a launch uses.
  const auto& launches = recording_->launches_;
  const auto uses_it = [&](const Recording::Launch& launch) {
    return std::any_of(launch.pointers.begin(), launch.pointers.end(),
                       [&](const Recording::Pointer& pointer) { return pointer.buffer == found->buffer; });
  };
  last_launches_[found->buffer] = Recording::kNone;
  return recording_->buffers_[found->buffer].input != Recording::kNone ||
         std::any_of(launches.begin(), launches.end(), uses_it);
}

std::unique_ptr<const Recording> Recorder::finish(at::TensorList results, bool shares_versions) {
  for (size_t position = 0; recording_ && position < results.size(); ++position) {
    if (!add_result(results, position)) refuse();
  }
  if (!recording_) return nullptr;
  for (size_t buffer = 0; buffer < starts_.size(); ++buffer) {
    const int last = last_launches_[buffer];
    if (last != Recording::kNone) recording_->launches_[last].released.push_back(static_cast<int>(buffer));
  }
  recording_->shares_versions_ = shares_versions;
  return std::move(recording_);
}

}  // namespace leanops::ops::plan
