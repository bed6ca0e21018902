#pragma once

// Makes a Recording while a pass runs as usual. Our launches report to it, and it watches ATen's ops: it notes their
// allocations, and gives up at any op that may launch a kernel of its own.

#include <memory>
#include <type_traits>

#include "ops/math/philox.h"
#include "ops/plan/recording.h"

namespace leanops::ops::plan {

/// Where the pointers and keys lie in a launch's arguments. Any other member needs a `list_pointers` of its own.
class Pointers {
 public:
  explicit Pointers(const void* args) : args_(static_cast<const std::byte*>(args)) {}

  template <class... Members>
  void operator()(Members&... members) {
    (add(members), ...);
  }

  std::vector<size_t> of_pointers, of_keys;

 private:
  template <class Member>
  void add(Member& member) {
    const size_t place = reinterpret_cast<const std::byte*>(&member) - args_;
    if constexpr (std::is_pointer_v<Member>) {
      of_pointers.push_back(place);
    } else if constexpr (std::is_same_v<Member, math::Key>) {
      of_keys.push_back(place);
    } else if constexpr (std::is_array_v<Member>) {
      for (auto& each : member) add(each);
    } else {
      list_pointers(member, *this);
    }
  }

  const std::byte* args_;
};

class Recorder {
 public:
  /// Records this thread's work on the device until `finish`. Each input is there, or is a key on the CPU.
  Recorder(at::Device device, at::TensorList inputs);
  ~Recorder();
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  static Recorder* current();

  void add_input(const at::Tensor& input);
  void add_allocation(const at::Tensor& fresh);

  /// `run(args)` makes the launch.
  template <class Args, class Run>
  void add_launch(Args args, Run run) {
    static_assert(std::is_trivially_copyable_v<Args> && sizeof(Args) <= kMostArgumentBytes);
    Pointers pointers(&args);
    pointers(args);
    add_launch(&args, sizeof(args), pointers, [run](const void* given) { run(*static_cast<const Args*>(given)); });
  }

  /// The pass does something that a replay would leave out.
  void refuse() { recording_.reset(); }
  bool is_recording() const { return recording_ != nullptr; }

  /// Null if it was refused. With `shares_versions`, results in one buffer count their writes together, as views do.
  std::unique_ptr<const Recording> finish(at::TensorList results, bool shares_versions);

 private:
  struct Input {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> identity;
    std::optional<math::Key> key;
  };

  void add_launch(const void* args, size_t bytes, const Pointers& pointers, std::function<void(const void*)> run);
  void add_buffer(const void* start, size_t bytes, int input);
  std::optional<Recording::Pointer> find(const void* pointer) const;
  bool add_result(at::TensorList results, size_t position);

  std::unique_ptr<Recording> recording_;
  std::vector<Input> inputs_;
  std::vector<const std::byte*> starts_;  // of each buffer
  std::vector<int> last_launches_;        // that use each buffer
  Recorder* outer_;
  uint64_t callback_;
  bool had_callbacks_;
};

}  // namespace leanops::ops::plan
