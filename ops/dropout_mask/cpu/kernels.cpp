#include "ops/cpu/levels.h"
#include "ops/cpu/masked_spans.h"
#include "ops/dropout_mask/args.h"

namespace leanops::cpu {

template <>
void run_at<kLevel>(const ops::dropout_mask::Args& args, const at::Tensor& kept) {
  const Mask mask = args.mask();
  const int64_t numel = kept.numel() / args.keys();
  CPU_CAPABILITY::MaskSource source(mask, MemoryOrder(args.sizes()));
  for (int64_t k = 0; k < args.keys(); ++k) {
    source.rule.key = static_cast<const math::Key*>(mask.key->const_data_ptr())[k];
    uint8_t* out = static_cast<uint8_t*>(kept.mutable_data_ptr()) + k * numel;
    CPU_CAPABILITY::for_each_masked_span(numel, source, [out] {
      return [out](int64_t flat, int64_t count, const uint8_t* bytes) {
        std::transform(bytes, bytes + count, out + flat, [](uint8_t byte) { return byte & 1; });
      };
    });
  }
}

}  // namespace leanops::cpu
