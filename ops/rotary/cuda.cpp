#include "ops/common/private_op.h"
#include "ops/common/rows.h"
#include "ops/cuda/call.h"
#include "ops/rotary/args.h"
#include "ops/rotary/cuda/launch.h"

namespace leanops::ops::rotary {
namespace {

void rows_on_cuda(const Args& args, const Args::Result& out) {
  cuda::Call call(args.query);
  const auto heads = [&](const at::Tensor& tensor, const cuda::Buffer& buffer) {
    const cuda::HeadRows rows{buffer, stride_at(tensor, -4), stride_at(tensor, -3), stride_at(tensor, -2)};
    for (const int64_t stride : {rows.batch, rows.head, rows.position}) call.has_rows_of(stride);
    return rows;
  };
  const auto input = [&](const at::Tensor& tensor) { return heads(tensor, call.input(tensor)); };
  const auto output = [&](const at::Tensor& tensor) { return heads(tensor, call.output(tensor)); };
  // A table's dtype has no say in the choice of a kernel.
  const auto table = [&](const at::Tensor& tensor) {
    call.is_regular_if(reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0);
    return heads(tensor, call.elements(tensor));
  };
  const cuda::RotaryArgs rotary{{input(args.query), input(args.key)},
                                {output(std::get<0>(out)), output(std::get<1>(out))},
                                table(args.cos),
                                table(args.sin),
                                size_at(args.query, -4),
                                size_at(args.query, -3),
                                size_at(args.key, -3),
                                args.query.size(-2),
                                args.query.size(-1),
                                args.cos.size(-1),
                                args.interleaved,
                                args.transposed};
  call.has_rows_of(rotary.width);
  call.has_rows_of(args.interleaved ? rotary.turned : rotary.turned / 2);
  call.launch([&](const cuda::Launch& launch) { cuda::launch_rotary(rotary, launch); });
}

}  // namespace

void on_cuda(const Args& args, const Args::Result& out) {
  run_on_rows(args, out, rows_on_cuda);
}

TORCH_LIBRARY_IMPL(leanops, CUDA, library) {
  implement<Args, on_cuda>(library);
}

}  // namespace leanops::ops::rotary
