#include <ATen/record_function.h>

#include "ops/cuda/call.h"
#include "ops/linear/cuda/launch.h"
#include "ops/linear/matrix.h"
#include "ops/vendor/cublas_plans.h"

namespace leanops::ops::linear {
namespace {

bool kernel_takes(const Copy& copy) {
  const Matrix& from = copy.from;
  return has_stored_elements(from.holder) && (from.column_stride == 1 || from.columns == 1) &&
         from.dtype() != at::kDouble;
}

cuda::PaddedCopy for_kernel(const Copy& copy) {
  const auto& [from, to, top, rows] = copy;
  const cuda::Buffer source{const_cast<void*>(from.holder.const_data_ptr()), cuda::dtype_of(from.holder)};
  const cuda::Buffer target{static_cast<char*>(to.holder.data_ptr()) + top * to.columns * to.holder.element_size(),
                            cuda::dtype_of(to.holder)};
  // As one long row, narrow or odd rows come in whole vectors too.
  if (from.is_dense() && from.columns == to.columns) {
    return {source, target, 1, from.rows * from.columns, 0, 1, rows * to.columns};
  }
  return {source, target, from.rows, from.columns, from.row_stride, rows, to.columns};
}

/// cuBLAS reads by columns, so this is the transpose.
std::optional<vendor::Operand> operand_of(const Matrix& matrix) {
  if (!has_stored_elements(matrix.holder)) return std::nullopt;
  if (matrix.column_stride == 1 && matrix.row_stride >= matrix.columns) {
    return vendor::Operand::of(matrix.holder, 0, matrix.row_stride);
  }
  if (matrix.row_stride == 1 && matrix.column_stride >= matrix.rows) {
    return vendor::Operand::of(matrix.holder, 0, matrix.column_stride).transposed();
  }
  return std::nullopt;
}

}  // namespace

bool copy_on_cuda(c10::ArrayRef<Copy> copies) {
  if (!std::all_of(copies.begin(), copies.end(), kernel_takes)) return false;
  const c10::cuda::CUDAGuard guard(copies[0].to.holder.device());
  for (size_t first = 0; first < copies.size(); first += cuda::kCopiesInLaunch) {
    std::array<cuda::PaddedCopy, cuda::kCopiesInLaunch> batch{};
    const size_t count = std::min(batch.size(), copies.size() - first);
    std::transform(&copies[first], &copies[first] + count, batch.begin(), for_kernel);
    cuda::launch_copies(batch.data(), static_cast<int>(count), c10::cuda::getCurrentCUDAStream());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }
  return true;
}

bool multiply_on_cuda(const Matrix& to, const Matrix& left, const Matrix& right, const at::Tensor& bias, bool adds) {
  if (to.dtype() != left.dtype() && to.dtype() != at::kFloat) return false;
  if (bias.defined() && !(has_stored_elements(bias) && bias.is_contiguous())) return false;
  const std::optional<vendor::Operand> first = operand_of(right), second = operand_of(left);
  const vendor::GemmShape problem{right.columns, left.rows, left.columns};
  const void* bias_data = bias.defined() ? bias.const_data_ptr() : nullptr;
  const vendor::Result result{to.holder, 0, to.row_stride, adds};
  if (!first || !second || !vendor::supports_gemm(problem, *first, *second, bias_data, result)) return false;
  RECORD_FUNCTION("leanops::_gemm", (std::vector<c10::IValue>{left.tensor(), right.tensor()}));
  const c10::cuda::CUDAGuard on_device(to.holder.device());
  return vendor::try_gemm(problem, *first, *second, bias_data, result);
}

}  // namespace leanops::ops::linear
