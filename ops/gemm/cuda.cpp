#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>

#include "ops/common/torch_internals.h"
#include "ops/cuda/call.h"
#include "ops/gemm/cublas_plans.h"
#include "ops/gemm/cuda/launch.h"
#include "ops/gemm/matrix.h"

namespace leanops::vendor {

void list_pointers(GemmCall& call, ops::plan::Pointers& list) {
  list(call.left.data, call.right.data, call.bias, call.result.data);
}

}  // namespace leanops::vendor

namespace leanops::ops::gemm {
namespace {

struct CopyBatch {
  cuda::PaddedCopy copies[cuda::kCopiesInLaunch];
  int count;
};

void list_pointers(CopyBatch& batch, plan::Pointers& list) {
  for (cuda::PaddedCopy& copy : batch.copies) list(copy.from, copy.to);
}

void launch_batch(const CopyBatch& batch, const cuda::Launch& launch) {
  cuda::launch_copies(batch.copies, batch.count, launch.stream);
}

/// cuBLASLt may fail on a GEMM that it has run before, and a replay has no tensors to give ATen.
void replay_gemm(const vendor::GemmCall& call) {
  if (vendor::try_gemm(call)) return;
  const auto by_rows = [](const vendor::Operand& operand, int64_t rows, int64_t columns) {
    const bool is_transposed = operand.operation == CUBLAS_OP_T;
    const std::array<int64_t, 2> strides{is_transposed ? 1 : operand.leading, is_transposed ? operand.leading : 1};
    return Matrix::of(at::from_blob(const_cast<void*>(operand.data), {rows, columns}, strides,
                                    at::device(at::kCUDA).dtype(operand.dtype)));
  };
  const auto& [problem, left, right, bias, result] = call;
  const Matrix to = by_rows({result.data, result.dtype, result.leading}, problem.n, problem.m);
  if (bias) to.tensor().copy_(by_rows({bias, result.dtype, problem.m}, 1, problem.m).tensor());
  const internals::WithoutAutocast guard;
  multiply_into(to, by_rows(right, problem.n, problem.k), by_rows(left, problem.k, problem.m),
                bias || result.accumulate);
}

bool kernel_takes(const Copy& copy) {
  const Matrix& from = copy.from;
  return has_stored_elements(from.holder) && (from.column_stride == 1 || from.columns == 1) &&
         from.dtype() != at::kDouble && copy.to.dtype() != at::kDouble;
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
  cuda::Call call(copies[0].to.holder);
  for (size_t first = 0; first < copies.size(); first += cuda::kCopiesInLaunch) {
    CopyBatch batch{{}, static_cast<int>(std::min<size_t>(cuda::kCopiesInLaunch, copies.size() - first))};
    std::transform(&copies[first], &copies[first] + batch.count, batch.copies, for_kernel);
    call.launch(launch_batch, batch);
  }
  return true;
}

bool multiply_on_cuda(const Matrix& to, const Matrix& left, const Matrix& right, const at::Tensor& bias, bool adds) {
  if (to.dtype() != left.dtype() && to.dtype() != at::kFloat) return false;
  if (bias.defined() && !(has_stored_elements(bias) && bias.is_contiguous())) return false;
  const std::optional<vendor::Operand> first = operand_of(right), second = operand_of(left);
  if (!first || !second) return false;
  const vendor::GemmCall call{{right.columns, left.rows, left.columns},
                              *first,
                              *second,
                              bias.defined() ? bias.const_data_ptr() : nullptr,
                              vendor::Result::of(to.holder, 0, to.row_stride, adds)};
  if (!vendor::supports_gemm(call)) return false;
  RECORD_FUNCTION("leanops::_gemm", (std::vector<c10::IValue>{left.tensor(), right.tensor()}));
  const c10::cuda::CUDAGuard on_device(to.holder.device());
  if (!vendor::try_gemm(call)) return false;
  if (auto* recorder = plan::Recorder::current()) recorder->add_launch(call, replay_gemm);
  return true;
}

}  // namespace leanops::ops::gemm
