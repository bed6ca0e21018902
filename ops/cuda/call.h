#pragma once

// From tensors to kernel arguments.

#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>

#include "ops/common/keys.h"
#include "ops/common/layout.h"
#include "ops/cuda/launch.h"
#include "ops/plan/recorder.h"

namespace leanops::cuda {

inline DType dtype_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kHalf:
      return DType::kFloat16;
    case at::kBFloat16:
      return DType::kBFloat16;
    case at::kFloat:
      return DType::kFloat32;
    case at::kDouble:
      return DType::kFloat64;
    default:
      TORCH_INTERNAL_ASSERT(false, "no kernel takes ", tensor.scalar_type());
  }
}

using ops::plan::Pointers;

inline void list_pointers(Buffer& buffer, Pointers& list) {
  list(buffer.data);
}

inline void list_pointers(Operand& operand, Pointers& list) {
  list(operand.buffer);
}

inline void list_pointers(KeyArgs& key, Pointers& list) {
  list(key.stored_key, key.rule.key);
}

inline void list_pointers(MaskArgs& mask, Pointers& list) {
  list(static_cast<KeyArgs&>(mask), mask.rows);
}

/// Runs `launcher(Launch)` on the current device and stream.
template <class Launcher>
void launch_with(Access access, const Launcher& launcher) {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  const c10::DeviceIndex device = stream.device_index();
  c10::SmallVector<at::DataPtr, 4> scratch;
  launcher(Launch{access, stream, device, *at::cuda::getDeviceProperties(device), [&scratch](size_t bytes) {
                    return scratch.emplace_back(c10::cuda::CUDACachingAllocator::get()->allocate(bytes)).get();
                  }});
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

/// Gathers the arguments of one call on the device, keeps their memory alive, and notes which Access they allow.
class Call {
 public:
  explicit Call(const at::Tensor& any) : guard_(any.device()) {}

  /// A dense tensor that is reached in vectors.
  Buffer output(const at::Tensor& tensor) {
    if (tensor.defined()) tensor.mutable_data_ptr();  // parts a copy-on-write tensor from its twin
    return input(tensor);
  }

  Buffer input(const at::Tensor& tensor) {
    if (!tensor.defined()) return {};
    mixed_ |= dtype_ && dtype_ != dtype_of(tensor);
    dtype_ = dtype_of(tensor);
    const Buffer buffer = elements(tensor);
    vectorized_ &= is_aligned(buffer);
    return buffer;
  }

  /// A tensor that is reached one element at a time.
  Buffer elements(const at::Tensor& tensor) {
    if (!tensor.defined()) return {};
    has_double_ |= tensor.scalar_type() == at::kDouble;
    return {const_cast<void*>(tensor.const_data_ptr()), dtype_of(tensor)};
  }

  /// A large tensor of any strides.
  Operand operand(const at::Tensor& tensor, const MemoryOrder& order) {
    if (!tensor.defined()) return {};
    const Walk walk = order.walk(tensor);
    if (walk.axes.size() > decltype(Operand::walk)::kCapacity) {
      return operand(kept_alive_.emplace_back(order.empty(tensor.options()).copy_(tensor)), order);
    }
    const Operand operand = make_operand(input(tensor), walk);
    vectorized_ &= operand.vectorized;
    regular_ &= walk.is_dense();
    return operand;
  }

  Operand bias(const at::Tensor& vector, const MemoryOrder& order, int64_t dim) {
    return vector.defined() ? make_operand(elements(vector), order.walk_along(vector, dim)) : Operand{};
  }

  KeyArgs key(const Mask& mask) {
    KeyArgs args{};
    if (!mask.drops()) return args;
    args.rule.threshold = math::threshold_of(mask.p);
    args.ties = math::tie_of(args.rule) * kBothHalves;
    args.minus_ties = (-args.ties & 0xFFFFU) * kBothHalves;
    const at::Tensor& words = kept_alive_.emplace_back(mask.key->contiguous());
    if (words.is_cpu()) {
      args.rule.key = read_key(words);
    } else {
      args.stored_key = static_cast<const math::Key*>(words.const_data_ptr());
    }
    return args;
  }

  MaskArgs mask(const Mask& mask, const Walk& walk) {
    const double scale = mask.drops() ? math::scale_of(mask.p) : 1;
    MaskArgs args{key(mask), scale, static_cast<float>(scale), {}, nullptr, 0};
    if (!mask.drops()) return args;
    constexpr int kMost = decltype(args.walk)::kCapacity;
    TORCH_CHECK_VALUE(walk.axes.size() <= kMost, "leanops: on CUDA a mask may have ", kMost,
                      " dimensions that cannot be merged, but this one has ", walk.axes.size());
    copy_walk(args.walk, walk);
    args.rows = walk.rows;
    args.last_row = walk.axes.back().size - 1;
    return args;
  }

  void is_regular_if(bool regular) { regular_ &= regular; }

  /// Vectors start afresh every `length` positions.
  void has_rows_of(int64_t length) { vectorized_ &= length % kVecSize == 0; }

  /// Runs `launcher(args, Launch)`, once all arguments are gathered. A plan may replay that on other memory, so `Args`
  /// needs a `list_pointers` that names all of its pointers and keys.
  template <class Args>
  void launch(void (*launcher)(const Args&, const Launch&), const Args& args) {
    const auto run = [launcher, access = access()](const Args& given) {
      launch_with(access, [&](const Launch& launch) { launcher(given, launch); });
    };
    run(args);
    if (auto* recorder = ops::plan::Recorder::current()) recorder->add_launch(args, run);
  }

  /// Runs `launcher(Launch)`, for an op that is no step of a plan.
  template <class Launcher>
  void launch(const Launcher& launcher) {
    if (auto* recorder = ops::plan::Recorder::current()) recorder->refuse();
    launch_with(access(), launcher);
  }

 private:
  static bool is_aligned(const Buffer& buffer) { return reinterpret_cast<uintptr_t>(buffer.data) % 16 == 0; }

  static WalkKind kind_of(const Walk& walk) {
    if (walk.is_dense()) return WalkKind::kDense;
    if (walk.axes.size() != 2) return WalkKind::kGeneral;
    const Axis inner = walk.axes[0], outer = walk.axes[1];
    const bool is_short =
        std::max({inner.size * outer.size, inner.stride, outer.stride}) <= std::numeric_limits<int32_t>::max();
    return is_short ? WalkKind::kMatrix : WalkKind::kGeneral;
  }

  template <class Fixed>
  static void copy_walk(Fixed& to, const Walk& from) {
    to.start = from.start;
    to.kind = kind_of(from);
    to.rank = static_cast<int>(from.axes.size());
    // The outermost axis takes what is left, with no division.
    for (int a = 0; a < to.rank; ++a)
      to.axes[a] = {a + 1 < to.rank ? Divisor(from.axes[a].size) : Divisor(), from.axes[a].stride};
  }

  static Operand make_operand(const Buffer& buffer, const Walk& walk) {
    Operand operand{buffer, is_aligned(buffer) && walk.has_vectors_of(kVecSize), {}};
    copy_walk(operand.walk, walk);
    return operand;
  }

  Access access() const {
    if (has_double_) return Access::kScatteredDouble;
    if (!vectorized_) return Access::kScattered;
    if (!regular_) return Access::kIrregular;
    return mixed_ || !dtype_ ? Access::kMixed : static_cast<Access>(*dtype_);
  }

  c10::cuda::CUDAGuard guard_;
  c10::SmallVector<at::Tensor, 3> kept_alive_;
  std::optional<DType> dtype_;
  bool vectorized_ = true, regular_ = true, mixed_ = false, has_double_ = false;
};

}  // namespace leanops::cuda
