#pragma once

// What every kernel's arguments are made of. Kernels see pointers and sizes, never a tensor.

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <functional>

#include "ops/math/mask.h"

namespace leanops::cuda {

/// A thread works on vectors of this many neighbouring elements: one Philox block, and 16 bytes or more.
constexpr int kVecSize = math::kBlockElements;

constexpr int64_t divide_up(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

enum class DType : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64 };

/// Contiguous elements, or none if `data` is null.
struct Buffer {
  void* data;
  DType dtype;
};

/// Divides numbers below 2^63 with a multiply and a shift (Granlund and Montgomery, PLDI 1994).
struct Divisor {
  Divisor() = default;
  explicit Divisor(int64_t divisor) : value(divisor) {
    while ((uint64_t{1} << shift) < value) ++shift;
    magic = static_cast<uint64_t>((static_cast<__uint128_t>((uint64_t{1} << shift) - value) << 64) / value) + 1;
    short_magic = static_cast<uint32_t>((magic - 1) >> 32) + 1;
  }

  uint64_t value = 1, magic = 1;
  uint32_t short_magic = 1;  // for numbers below 2^31
  int shift = 0;
};

/// Most walks are simple enough for a short cut.
enum class WalkKind : uint8_t {
  kDense,
  kMatrix,  // two axes, with positions and strides below 2^31
  kGeneral,
};

/// A leanops::Walk that fits in a kernel's arguments.
template <int kMostAxes>
struct FixedWalk {
  static constexpr int kCapacity = kMostAxes;

  /// The flat positions in one step of the outermost axis.
  int64_t period() const {
    int64_t positions = 1;
    for (int a = 0; a + 1 < rank; ++a) positions *= static_cast<int64_t>(axes[a].size.value);
    return positions;
  }

  int64_t start;
  int rank;
  WalkKind kind;
  struct {
    Divisor size;
    int64_t stride;
  } axes[kMostAxes];
};

struct Operand {
  Buffer buffer;
  bool vectorized;  // every vector is contiguous and aligned
  FixedWalk<4> walk;
};

constexpr uint32_t kBothHalves = 0x00010001;

struct KeyArgs {
  const math::Key* stored_key;  // on the device; if null, the key is the rule's
  math::MaskRule rule;
  uint32_t ties, minus_ties;  // math::tie_of and its negative, in both halves of a word
};

struct MaskArgs : KeyArgs {
  double scale;          // 1 if nothing is dropped
  float float_scale;     // converting in a kernel is slow on GPUs with few double units
  FixedWalk<25> walk;    // as many axes as torch's own CUDA kernels take
  const uint32_t* rows;  // Walk::rows
  int64_t last_row;
};

/// How a kernel reaches its operands. The first four need no index arithmetic.
enum class Access : uint8_t {
  kFloat16,  // the large operands are dense and come in aligned vectors, and the bias repeats
  kBFloat16,
  kFloat32,
  kMixed,      // the same in several dtypes
  kIrregular,  // the large operands come in aligned vectors
  kScattered,  // one element at a time
  kScatteredDouble,
};

struct Launch {
  Access access;
  cudaStream_t stream;
  int8_t device_index;
  const cudaDeviceProp& device;
  /// Device memory that stays valid for the work queued by this launch.
  std::function<void*(size_t bytes)> scratch;

  size_t compute_bytes() const { return access == Access::kScatteredDouble ? sizeof(double) : sizeof(float); }
};

/// Keeps an answer of CUDA's about a kernel, which is too slow to ask for on each launch. Make it a static.
class OncePerDevice {
 public:
  /// `ask()` gives 0 if it fails. The failure then stays in cudaGetLastError, which the launcher's caller reads.
  template <class Ask>
  int get(const Launch& launch, const Ask& ask) {
    std::atomic<int>& answer = answers_[launch.device_index];
    if (answer == 0) answer = ask();
    return answer;
  }

 private:
  std::atomic<int> answers_[INT8_MAX + 1]{};
};

/// Lets the kernel have up to `bytes` of dynamic shared memory, which must be the same on each call for a device.
template <auto kKernel>
bool allow_shared_memory(const Launch& launch, size_t bytes) {
  static OncePerDevice allowed;
  return allowed.get(launch, [&] {
    return cudaFuncSetAttribute(reinterpret_cast<const void*>(kKernel), cudaFuncAttributeMaxDynamicSharedMemorySize,
                                static_cast<int>(bytes)) == cudaSuccess;
  });
}

}  // namespace leanops::cuda
