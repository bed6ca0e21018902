#include "ops/cpu/levels.h"
#include "ops/scaled_dot_product_attention/blockwise.h"
#include "ops/scaled_dot_product_attention/cpu/backward.h"
#include "ops/scaled_dot_product_attention/cpu/forward.h"

namespace leanops::cpu {

namespace attention = ops::attention;

namespace CPU_CAPABILITY {
namespace {

bool cpu_kernel_supports(const attention::Args& args) {
  if (args.query.numel() == 0 || args.value.numel() == 0) return false;
  if (args.sequences.are_given() && args.sequences.count() == 0) return false;
  // Each thread holds some thousand rows of a head, which if those are very wide would outweigh short operands.
  const int64_t width = std::max(args.query.size(-1), args.value.size(-1));
  return width <= std::max<int64_t>(512, 16 * std::min(args.query.size(-2), args.key.size(-2)));
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_at<kLevel>(const attention::Args& args, const attention::Args::Result& out) {
  if (!CPU_CAPABILITY::cpu_kernel_supports(args)) {
    return CPU_CAPABILITY::share_out(1, [&](int64_t, int64_t) { attention::blockwise_forward(args, out); });
  }
  const auto kernel =
      is_double(args.query) ? CPU_CAPABILITY::run_attention<double> : CPU_CAPABILITY::run_attention<float>;
  kernel(std::get<0>(out), std::get<1>(out), args);
}

template <>
void run_at<kLevel>(const attention::BackwardArgs& args, const attention::Gradients& out) {
  if (!CPU_CAPABILITY::cpu_kernel_supports(args)) {
    return CPU_CAPABILITY::share_out(1, [&](int64_t, int64_t) { attention::blockwise_backward(args, out); });
  }
  const auto kernel = is_double(args.query) ? CPU_CAPABILITY::run_attention_backward<double>
                                            : CPU_CAPABILITY::run_attention_backward<float>;
  kernel(args, out);
}

}  // namespace leanops::cpu
