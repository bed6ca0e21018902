#include <ATen/ceil_div.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <c10/util/llvmMathExtras.h>

#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/dequantize/args.h"

namespace leanops::ops::dequantize {
namespace {

constexpr int64_t kSmallestBlock = 8, kLargestBlock = 4096;

/// Each scale, once for each of the things that share it.
at::Tensor spread(const at::Tensor& scales, int64_t sharers, int64_t count) {
  return scales.reshape({-1, 1}).expand({-1, sharers}).flatten().narrow(0, 0, count);
}

}  // namespace

void Args::check() const {
  const auto is_sound = [](const c10::SymInt& length) { return length >= 0 && length <= INT32_MAX; };
  LEANOPS_CHECK_VALUE(size.size() == 2 && is_sound(size[0]) && is_sound(size[1]), kOp,
                      "size must be two numbers from 0 to 2^31 - 1, but got ", c10::SymIntArrayRef(size));
  LEANOPS_CHECK_VALUE(
      block_size >= kSmallestBlock && block_size <= kLargestBlock && (block_size & (block_size - 1)) == 0, kOp,
      "block_size must be a power of two from 8 to 4096, but got ", block_size);
  LEANOPS_CHECK_TYPE(checked_dtype(kOp, "dtype_id", dtype_id) != at::kDouble, kOp, "dtype_id must not be float64");
  const ReferenceOperand reference(kOp, "levels", levels);
  const auto check_part = [&](const char* name, const at::Tensor& part, at::ScalarType dtype, int64_t bytes) {
    check_supported(kOp, name, part);
    reference.check_same_device(name, part);
    LEANOPS_CHECK_VALUE(part.scalar_type() == dtype && part.is_contiguous() && part.sym_nbytes() == bytes, kOp, name,
                        " must be ", bytes, " contiguous bytes of ", dtype_name(dtype), ", but got ",
                        dtype_name(part.scalar_type()), " ", part.sym_sizes());
  };
  constexpr auto kFloatBytes = static_cast<int64_t>(sizeof(float));
  const int64_t blocks = at::ceil_div<int64_t>(count(), block_size);
  check_part("packed", packed, packed.scalar_type(), at::ceil_div<int64_t>(count(), 2));
  check_part("levels", levels, at::kFloat, math::kFourBitLevels * kFloatBytes);
  LEANOPS_CHECK_VALUE(!scale_levels == !group_scales && !scale_levels == !scale_offset, kOp,
                      "scale_levels, group_scales and scale_offset must be given together");
  if (!scale_levels) return check_part("scales", scales, at::kFloat, blocks * kFloatBytes);
  check_part("scales", scales, at::kByte, blocks);
  check_part("scale_levels", *scale_levels, at::kFloat, math::kScaleLevels * kFloatBytes);
  check_part("group_scales", *group_scales, at::kFloat,
             at::ceil_div<int64_t>(blocks, math::kBlocksInAGroup) * kFloatBytes);
  check_part("scale_offset", *scale_offset, at::kFloat, kFloatBytes);
}

at::Tensor Args::allocate() const {
  return at::empty_symint(size, levels.options().dtype(static_cast<at::ScalarType>(dtype_id)));
}

at::Tensor Args::definition() const {
  at::Tensor of_blocks = scales.flatten();
  if (scale_levels) {
    of_blocks = scale_levels->take(of_blocks.to(at::kLong))
                    .mul(spread(*group_scales, math::kBlocksInAGroup, scales.numel()))
                    .add(scale_offset->flatten());
  }
  const at::Tensor bytes = packed.flatten().view(at::kByte).to(at::kLong);
  const at::Tensor codes = at::stack({bytes.bitwise_right_shift(4), bytes.bitwise_and(15)}, 1).flatten();
  return levels.take(codes.narrow(0, 0, count()))
      .mul(spread(of_blocks, block_size, count()))
      .view_symint(size)
      .to(static_cast<at::ScalarType>(dtype_id));
}

math::FourBitWeights Args::weights() const {
  const auto floats = [](const OptionalTensor& part) { return part ? part->const_data_ptr<float>() : nullptr; };
  return {static_cast<const uint8_t*>(packed.const_data_ptr()),
          levels.const_data_ptr<float>(),
          scales.const_data_ptr(),
          floats(scale_levels),
          floats(group_scales),
          floats(scale_offset),
          count(),
          static_cast<int>(c10::llvm::Log2_64(block_size))};
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_private<Args>(library);
  library.impl("_dequantize_4bit", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

}  // namespace leanops::ops::dequantize
