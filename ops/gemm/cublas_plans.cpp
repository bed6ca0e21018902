#include "ops/gemm/cublas_plans.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDADataType.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <cublasLt.h>

#include <array>
#include <map>

#include "ops/common/torch_internals.h"
#include "ops/vendor/status.h"

#define LEANOPS_PLAN_CALL(...) LEANOPS_CUBLAS_CALL("linear", __VA_ARGS__)

namespace leanops::vendor {
namespace {

constexpr uint32_t kPlanAlignment = 16;
constexpr size_t kMostPlans = 4096;  // of about 0.5 KB each

/// The descriptors are ordinary host memory, so a plan can outlive CUDA when a thread ends.
class Plan {
 public:
  Plan(const GemmShape& problem, const Operand& left, const Operand& right, const void* bias, const Operand& result,
       uint64_t workspace_bytes) {
    // A thread of autograd's may have no context yet, and cuBLASLt makes none.
    C10_CUDA_CHECK(cudaSetDevice(c10::cuda::current_device()));
    LEANOPS_PLAN_CALL(cublasLtMatmulDescInit, &description_, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    set(CUBLASLT_MATMUL_DESC_TRANSA, left.operation);
    set(CUBLASLT_MATMUL_DESC_TRANSB, right.operation);
    if (bias) set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    if (bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    describe(left_, left, problem.m, problem.k);
    describe(right_, right, problem.k, problem.n);
    describe(result_, result, problem.m, problem.n);

    cublasLtMatmulPreferenceOpaque_t preference{};
    LEANOPS_PLAN_CALL(cublasLtMatmulPreferenceInit, &preference);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      LEANOPS_PLAN_CALL(cublasLtMatmulPreferenceSetAttribute, &preference, attribute, &value, sizeof(value));
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
    for (const auto attribute :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      prefer(attribute, kPlanAlignment);
    }
    int found = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(at::cuda::getCurrentCUDABlasLtHandle(), &description_, &left_, &right_, &result_,
                                       &result_, &preference, 1, &choice_, &found);
    has_kernel_ = status == CUBLAS_STATUS_SUCCESS && found > 0;
  }

  bool run(const void* left, const void* right, const void* bias, void* result, bool accumulate) {
    if (!has_kernel_) return false;
    if (bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    const size_t bytes = choice_.workspaceSize;
    const c10::DataPtr workspace = bytes > 0 ? c10::cuda::CUDACachingAllocator::get()->allocate(bytes) : c10::DataPtr();
    const float one = 1, beta = accumulate ? 1 : 0;
    const cublasStatus_t status = cublasLtMatmul(
        at::cuda::getCurrentCUDABlasLtHandle(), &description_, &one, left, &left_, right, &right_, &beta, result,
        &result_, result, &result_, &choice_.algo, workspace.get(), bytes, c10::cuda::getCurrentCUDAStream());
    has_kernel_ = status == CUBLAS_STATUS_SUCCESS;
    if (!has_kernel_) {
      TORCH_WARN("leanops.linear: cublasLtMatmul failed with ", cublasGetStatusName(status),
                 ", so torch's matmul runs GEMMs of this shape");
    }
    return has_kernel_;
  }

 private:
  template <class Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
    LEANOPS_PLAN_CALL(cublasLtMatmulDescSetAttribute, &description_, attribute, static_cast<const void*>(&value),
                      sizeof(Value));
  }

  /// Describes an operand that is `rows` by `columns` after its operation.
  static void describe(cublasLtMatrixLayoutOpaque_t& layout, const Operand& operand, int64_t rows, int64_t columns) {
    if (operand.operation == CUBLAS_OP_T) std::swap(rows, columns);
    LEANOPS_PLAN_CALL(cublasLtMatrixLayoutInit, &layout, at::cuda::ScalarTypeToCudaDataType(operand.dtype), rows,
                      columns, operand.leading);
  }

  cublasLtMatmulDescOpaque_t description_{};
  cublasLtMatrixLayoutOpaque_t left_{}, right_{}, result_{};
  cublasLtMatmulHeuristicResult_t choice_{};
  bool has_kernel_ = false;
};

bool has_aligned_columns(const void* data, int64_t leading) {
  return reinterpret_cast<uintptr_t>(data) % kPlanAlignment == 0 && leading * 2 % kPlanAlignment == 0;
}

}  // namespace

bool supports_gemm(const GemmCall& call) {
  const auto& [problem, left, right, bias, result] = call;
  return has_aligned_columns(left.data, left.leading) && has_aligned_columns(right.data, right.leading) &&
         has_aligned_columns(bias, problem.m) && has_aligned_columns(result.data, result.leading) &&
         std::max({problem.m, problem.n, problem.k, left.leading, right.leading, result.leading}) <= INT32_MAX &&
         (bias == nullptr || internals::prefers_cublaslt(/*has_bias=*/true));
}

bool try_gemm(const GemmCall& call) {
  const auto& [problem, left, right, bias, result] = call;
  const Operand target{result.data, result.dtype, result.leading};
  if (!internals::prefers_cublaslt(bias != nullptr)) {
    Cublas("linear").gemm(problem, left, right, result);
    return true;
  }
  const size_t workspace_bytes = internals::cublaslt_workspace_bytes();
  using Key = std::array<int64_t, 13>;
  const Key key{problem.m,
                problem.n,
                problem.k,
                left.leading,
                right.leading,
                result.leading,
                left.operation,
                right.operation,
                static_cast<int64_t>(left.dtype),
                static_cast<int64_t>(target.dtype),
                bias != nullptr,
                c10::cuda::current_device(),
                static_cast<int64_t>(workspace_bytes)};
  thread_local std::map<Key, Plan> plans;
  if (plans.size() >= kMostPlans) plans.clear();
  Plan& plan = plans.try_emplace(key, problem, left, right, bias, target, workspace_bytes).first->second;
  return plan.run(left.data, right.data, bias, result.data, result.accumulate);
}

}  // namespace leanops::vendor
