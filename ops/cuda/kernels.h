#pragma once

// The CUDA kernels that several ops share.

#include "ops/norm/job.h"

namespace leanops::cuda {

void run(const Epilogue& job, const at::Tensor& y);
void run(const EpilogueBackward& job, const EpilogueGradients& out);
void run(const BiasGradient& job, const at::Tensor& sums);
void run(const Norm& job, const NormRows& out);
void run(const NormBackward& job, const NormGradients& out);

}  // namespace leanops::cuda
