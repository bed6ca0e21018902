#include "ops/plan/recording.h"

#include <c10/core/DeviceGuard.h>

#include <cstring>

#include "ops/common/keys.h"
#include "ops/common/torch_internals.h"

namespace leanops::ops::plan {
namespace {

std::byte* start_of(const at::Tensor& tensor) {
  return static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr()));
}

}  // namespace

bool Recording::fits(at::TensorList inputs) const {
  return std::all_of(overlaps_.begin(), overlaps_.end(), [&](const Overlap& overlap) {
    return start_of(inputs[overlap.second]) - start_of(inputs[overlap.first]) == overlap.distance;
  });
}

std::vector<at::Tensor> Recording::replay(std::vector<at::Tensor> inputs) const {
  const c10::DeviceGuard guard(device_);
  std::vector<at::DataPtr> memory(buffers_.size());
  const auto address_of = [&](int index) {
    const Buffer& buffer = buffers_[index];
    if (buffer.input != kNone) return start_of(inputs[buffer.input]);
    if (!memory[index]) memory[index] = allocator_->allocate(buffer.bytes);
    return static_cast<std::byte*>(memory[index].get());
  };
  for (const Launch& launch : launches_) {
    alignas(std::max_align_t) std::byte args[kMostArgumentBytes];
    std::memcpy(args, launch.args.data(), launch.args.size());
    for (const auto& [place, buffer, offset] : launch.pointers) {
      const std::byte* pointer = address_of(buffer) + offset;
      std::memcpy(args + place, static_cast<const void*>(&pointer), sizeof(pointer));
    }
    for (const auto& [place, input] : launch.keys) {
      const math::Key key = read_key(inputs[input]);
      std::memcpy(args + place, &key, sizeof(key));
    }
    launch.run(args);
    for (const int index : launch.released) {
      buffers_[index].input == kNone ? memory[index].clear() : inputs[buffers_[index].input].reset();
    }
  }
  return results_in(inputs, memory);
}

std::vector<at::Tensor> Recording::results_in(const std::vector<at::Tensor>& inputs,
                                              std::vector<at::DataPtr>& memory) const {
  std::vector<at::Tensor> results(results_.size()), first_in(buffers_.size());
  for (size_t i = 0; i < results.size(); ++i) {
    const auto& [input, earlier, index, dtype, offset, sizes, strides] = results_[i];
    if (input != kNone) results[i] = inputs[input];
    if (earlier != kNone) results[i] = results[earlier];
    if (index == kNone) continue;
    const Buffer& buffer = buffers_[index];
    const at::Tensor& base = buffer.input == kNone ? first_in[index] : inputs[buffer.input];
    c10::Storage storage = base.defined() ? base.storage()
                                          : c10::Storage(c10::Storage::use_byte_size_t(), buffer.bytes,
                                                         std::move(memory[index]), allocator_, /*resizable=*/true);
    const size_t start = offset + (buffer.input == kNone ? 0 : base.storage_offset() * base.itemsize());
    results[i] = internals::tensor_on(std::move(storage), dtype, static_cast<int64_t>(start / c10::elementSize(dtype)),
                                      sizes, strides);
    if (base.defined() && shares_versions_) internals::count_writes_together(results[i], base);
    if (!base.defined()) first_in[index] = results[i];
  }
  return results;
}

}  // namespace leanops::ops::plan
