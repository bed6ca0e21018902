#pragma once

// The kernels' arguments and launchers. Kernels see pointers and sizes, never a tensor.

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <initializer_list>

#include "ops/math/epilogue.h"
#include "ops/math/mask.h"

namespace leanops::cuda {

/// A thread works on packs of this many neighbouring elements: one Philox block, and 16 bytes or more.
constexpr int kPack = math::kBlockElements;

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
  bool packed;  // every pack is one aligned vector
  FixedWalk<4> walk;
};

constexpr uint32_t kBothHalves = 0x00010001;

struct MaskArgs {
  const math::Key* stored_key;  // on the device; if null, the key is the rule's
  math::MaskRule rule;
  uint32_t ties, minus_ties;  // math::tie_of and its negative, in both halves of a word
  double scale;               // 1 if nothing is dropped
  float float_scale;          // converting in a kernel is slow on GPUs with few double units
  FixedWalk<25> walk;         // as many axes as torch's own CUDA kernels take
};

/// (first, second) is (x, residual) forward and (grad, x) backward.
struct EpilogueArgs {
  Buffer out;
  int64_t numel;
  math::Stages stages;
  Operand first, second, bias;
  bool bias_repeats;  // with its walk's period; so does a missing one
  MaskArgs mask;
};

struct NormArgs {
  Buffer total, weight;
  void* statistics;  // [rstd, mean][rows] in the compute type
  int64_t rows, width;
  bool centred, drops;
  MaskArgs mask;
};

struct NormForwardArgs : NormArgs {
  Buffer x, bias, residual, norm_bias, normed;
  double eps;
};

struct NormBackwardArgs : NormArgs {
  Buffer grad_normed, grad_total, grad_x, grad_residual;
  Buffer sums[3];  // the gradients of bias, norm_weight and norm_bias
};

/// How a kernel reaches its operands. The first four need no index arithmetic.
enum class Access : uint8_t {
  kFloat16,  // the large operands are dense and come in aligned packs, and the bias repeats
  kBFloat16,
  kFloat32,
  kMixed,      // the same in several dtypes
  kIrregular,  // the large operands come in aligned packs
  kScattered,  // one element at a time
  kScatteredDouble,
};

struct Launch {
  Access access;
  cudaStream_t stream;
  const cudaDeviceProp& device;
  /// Device memory that stays valid for the work queued by this launch.
  std::function<void*(size_t bytes)> scratch;

  size_t compute_bytes() const { return access == Access::kScatteredDouble ? sizeof(double) : sizeof(float); }
};

/// One mask of `numel` elements for each of the `keys` stored keys.
void launch_dropout_mask(bool* kept, int64_t keys, int64_t numel, const MaskArgs& mask, cudaStream_t stream);

void launch_epilogue(math::Direction direction, const EpilogueArgs& args, const Launch& launch);

/// For memory that is [..., rows, columns] with the mask index running down the rows.
void launch_crossed_epilogue(math::Direction direction, const EpilogueArgs& args, int64_t rows, int64_t columns,
                             const Launch& launch);

/// The backward epilogue, whose values are also summed: flat position i counts toward `sums[i / step % channels]`.
/// Without stages or an output, that is the bias gradient alone. With stages, `step` is 1.
void launch_column_sums(const EpilogueArgs& args, Buffer sums, int64_t channels, int64_t step, const Launch& launch);

/// Whether packs then start afresh with each run of `step` positions.
constexpr bool sums_by_runs(int64_t step) {
  return step >= 64;
}

void launch_norm(const NormForwardArgs& args, const Launch& launch);
void launch_norm_backward(const NormBackwardArgs& args, const Launch& launch);

}  // namespace leanops::cuda
