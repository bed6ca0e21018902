#include <ATen/Parallel.h>

#include <cstring>

#include "ops/common/private_op.h"
#include "ops/packing/take_rows.h"

namespace leanops::ops::packing {
namespace {

void on_cpu(const Args& args, const at::Tensor& y) {
  constexpr int64_t kBytesWorthAThread = 1 << 17;
  const at::Tensor x = args.x.contiguous();
  const int64_t bytes = args.row_bytes(), count = args.inverse.numel();
  const auto* rows = args.rows.const_data_ptr<int32_t>();
  const auto* from = static_cast<const std::byte*>(x.const_data_ptr());
  auto* to = static_cast<std::byte*>(y.mutable_data_ptr());
  at::parallel_for(0, args.rows.numel(), 1 + kBytesWorthAThread / bytes, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (rows[i] >= 0 && rows[i] < count) {
        std::memcpy(to + i * bytes, from + rows[i] * bytes, bytes);
      } else {
        std::memset(to + i * bytes, 0, bytes);
      }
    }
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, CPU, library) {
  implement<Args, on_cpu>(library);
}

}  // namespace leanops::ops::packing
