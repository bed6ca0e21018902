#pragma once

// GEMMs of 16-bit matrices, on the library and within the workspace that torch would give them. cuBLASLt takes the host
// longer to choose a kernel than to launch it, so each thread keeps its choices by shape.

#include "ops/vendor/cublas_gemm.h"

namespace leanops::vendor {

/// A `bias` of the result's dtype is added to each column.
struct GemmCall {
  GemmShape problem;
  Operand left, right;
  const void* bias;
  Result result;
};

/// Whether all columns start on 16 bytes, the result's too, and all sizes fit in an int. A bias needs cuBLASLt.
bool supports_gemm(const GemmCall& call);

/// Fills the result, or adds to it, on the current device and stream. Does nothing, and returns false, if cuBLASLt has
/// no kernel for the GEMM or fails to launch it.
bool try_gemm(const GemmCall& call);

}  // namespace leanops::vendor
