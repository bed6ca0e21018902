#pragma once

// The launches and allocations of one pass, which can be made again on other tensors of the same sizes and strides.
// That skips the checks, views and dispatch around each launch. A recording holds no memory of the device's: a replay
// allocates and frees what the pass did.

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace leanops::ops::plan {

class Recording {
 public:
  /// Whether inputs that overlapped in memory do so in the same way.
  bool fits(at::TensorList inputs) const;

  /// Returns the results. It lets go of each input after the last launch that reads it.
  std::vector<at::Tensor> replay(std::vector<at::Tensor> inputs) const;

 private:
  friend class Recorder;

  static constexpr int kNone = -1;

  /// Memory that the pass allocated, or that one of its inputs lies in.
  struct Buffer {
    int input;
    size_t bytes;
  };

  /// The pointer at `place` among a launch's arguments points `offset` bytes into the buffer.
  struct Pointer {
    size_t place;
    int buffer;
    size_t offset;
  };

  /// The key at `place` is the value of an input on the CPU.
  struct Key {
    size_t place;
    int input;
  };

  struct Launch {
    std::vector<std::byte> args;
    std::function<void(const void* args)> run;
    std::vector<Pointer> pointers;
    std::vector<Key> keys;
    std::vector<int> released;  // the buffers that nothing later needs
  };

  /// An input, an earlier result, or a tensor in a buffer. With none of those it is undefined.
  struct Result {
    int input = kNone, earlier = kNone, buffer = kNone;
    at::ScalarType dtype{};
    size_t offset = 0;
    at::DimVector sizes, strides;
  };

  struct Overlap {
    int first, second;
    std::ptrdiff_t distance;
  };

  std::vector<at::Tensor> results_in(const std::vector<at::Tensor>& inputs, std::vector<at::DataPtr>& memory) const;

  at::Device device_{at::kCPU};
  at::Allocator* allocator_ = nullptr;
  bool shares_versions_ = false;
  std::vector<Buffer> buffers_;
  std::vector<Launch> launches_;
  std::vector<Result> results_;
  std::vector<Overlap> overlaps_;
};

/// The most that a launch's arguments may take.
constexpr size_t kMostArgumentBytes = 4096;

}  // namespace leanops::ops::plan
