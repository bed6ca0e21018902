#include "ops/common/private_op.h"
#include "ops/common/rows.h"
#include "ops/cuda/call.h"
#include "ops/rotary/cuda/launch.h"
#include "ops/rotary/normed.h"

namespace leanops::cuda {

void list_pointers(HeadRows& rows, Pointers& list) {
  list(rows.buffer);
}

void list_pointers(RotaryArgs& args, Pointers& list) {
  list(args.in, args.out, args.cos, args.sin);
}

void list_pointers(NormedRotaryArgs& args, Pointers& list) {
  list(static_cast<RotaryArgs&>(args), args.weights, args.grad, args.grad_weights);
}

}  // namespace leanops::cuda

namespace leanops::ops::rotary {
namespace {

cuda::HeadRows heads_of(cuda::Call& call, const at::Tensor& tensor, const cuda::Buffer& buffer) {
  const cuda::HeadRows rows{buffer, stride_at(tensor, -4), stride_at(tensor, -3), stride_at(tensor, -2)};
  for (const int64_t stride : {rows.batch, rows.head, rows.position}) call.has_rows_of(stride);
  return rows;
}

bool starts_a_vector(const at::Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
}

cuda::RotaryArgs rotary_args(cuda::Call& call, const Args& args, const Args::Result& out) {
  const auto input = [&](const at::Tensor& tensor) { return heads_of(call, tensor, call.input(tensor)); };
  const auto output = [&](const at::Tensor& tensor) { return heads_of(call, tensor, call.output(tensor)); };
  // The dtype of cos and sin has no say in the choice of a kernel.
  const auto cos_or_sin = [&](const at::Tensor& tensor) {
    call.is_regular_if(starts_a_vector(tensor));
    return heads_of(call, tensor, call.elements(tensor));
  };
  const cuda::RotaryArgs rotary{{input(args.query), input(args.key)},
                                {output(std::get<0>(out)), output(std::get<1>(out))},
                                cos_or_sin(args.cos),
                                cos_or_sin(args.sin),
                                size_at(args.query, -4),
                                size_at(args.query, -3),
                                size_at(args.key, -3),
                                args.query.size(-2),
                                args.query.size(-1),
                                args.cos.size(-1),
                                args.interleaved,
                                args.transposed};
  call.has_rows_of(rotary.width);
  call.has_rows_of(args.interleaved ? rotary.rotary_dim : rotary.rotary_dim / 2);
  return rotary;
}

void rows_on_cuda(const Args& args, const Args::Result& out) {
  cuda::Call call(args.query);
  const cuda::RotaryArgs rotary = rotary_args(call, args, out);
  call.launch(cuda::launch_rotary, rotary);
}

/// The tensor itself if its rows are aligned vectors, or else a copy.
at::Tensor with_aligned_rows(const at::Tensor& tensor) {
  bool fits = tensor.stride(-1) == 1 && starts_a_vector(tensor);
  for (int64_t dim = -tensor.dim(); dim < -1; ++dim) fits &= stride_at(tensor, dim) % cuda::kVecSize == 0;
  return fits ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

void launch_normed(const cuda::NormedRotaryArgs& args, const cuda::Launch& launch) {
  TORCH_INTERNAL_ASSERT(launch.access < cuda::Access::kMixed);
  cuda::launch_normed_rotary(args, launch);
}

}  // namespace

void on_cuda(const Args& args, const Args::Result& out) {
  run_on_rows(args, out, rows_on_cuda);
}

void normed_on_cuda(const NormedArgs& args, const Args::Result& grads, const NormedResults& out) {
  cuda::Call call(args.query);
  Tensors copies;
  const auto kept = [&](const at::Tensor& tensor) { return copies.emplace_back(with_aligned_rows(tensor)); };
  const auto grad = [&](const at::Tensor& tensor) {
    if (!tensor.defined()) return cuda::HeadRows{};
    const at::Tensor rows = kept(tensor);
    return heads_of(call, rows, call.input(rows));
  };
  const auto& [grad_query, grad_key] = grads;
  const Args rows{kept(args.query), kept(args.key),   kept(args.cos),
                  kept(args.sin),   args.interleaved, grad_query.defined()};
  const HeadNorms& norms = args.norms;
  const cuda::NormedRotaryArgs normed{
      rotary_args(call, rows, {out.query, out.key}),
      {call.elements(kept(*norms.query_weight)), call.elements(kept(*norms.key_weight))},
      static_cast<float>(norms.eps),
      static_cast<float>(norms.weight_offset),
      {grad(grad_query), grad(grad_key)},
      {call.elements(out.query_weight), call.elements(out.key_weight)}};
  call.launch(launch_normed, normed);
}

TORCH_LIBRARY_IMPL(leanops, CUDA, library) {
  implement<Args, on_cuda>(library);
}

}  // namespace leanops::ops::rotary
