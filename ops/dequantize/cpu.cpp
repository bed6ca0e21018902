#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <ATen/ceil_div.h>

#include "ops/common/private_op.h"
#include "ops/dequantize/args.h"

namespace leanops::ops::dequantize {
namespace {

/// A block's 16 values are rounded once, and then only looked up.
template <class T>
void fill_block(const math::FourBitWeights& weights, int64_t start, int64_t end, T* to) {
  const float scale = weights.scale_at(start);
  std::array<T, math::kFourBitLevels> values;
  for (size_t code = 0; code < values.size(); ++code) values[code] = weights.levels[code] * scale;
  for (int64_t pair = start / 2; pair < end / 2; ++pair) {
    const uint8_t codes = weights.packed[pair];
    to[2 * pair] = values[codes >> 4];
    to[2 * pair + 1] = values[codes & 15];
  }
  if (end % 2 != 0) to[end - 1] = values[weights.packed[end / 2] >> 4];
}

void on_cpu(const Args& args, const at::Tensor& y) {
  constexpr int64_t kElementsWorthAThread = 1 << 16;
  const math::FourBitWeights weights = args.weights();
  const int64_t size = args.block_size, blocks = at::ceil_div<int64_t>(weights.count, size);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, y.scalar_type(), "leanops::_dequantize_4bit", [&] {
    auto* to = y.mutable_data_ptr<scalar_t>();
    at::parallel_for(0, blocks, kElementsWorthAThread / size, [&](int64_t begin, int64_t end) {
      for (int64_t block = begin; block < end; ++block) {
        fill_block(weights, block * size, std::min((block + 1) * size, weights.count), to);
      }
    });
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, CPU, library) {
  implement<Args, on_cpu>(library);
}

}  // namespace leanops::ops::dequantize
