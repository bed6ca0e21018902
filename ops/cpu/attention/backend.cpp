#include "ops/cpu/attention/backward.h"
#include "ops/cpu/attention/forward.h"
#include "ops/cpu/attention/levels.h"

namespace leanops::cpu::CPU_CAPABILITY {
namespace {

class TiledAttention final : public AttentionBackend {
  void forward(const at::Tensor& output, const at::Tensor& statistics, const Attention& attention) const override {
    const auto run = statistics.scalar_type() == at::kDouble ? run_attention<double> : run_attention<float>;
    run(output, statistics, attention);
  }

  void backward(const AttentionGradients& gradients, const at::Tensor& grad, const at::Tensor& statistics,
                const Attention& attention) const override {
    const auto run =
        statistics.scalar_type() == at::kDouble ? run_attention_backward<double> : run_attention_backward<float>;
    run(gradients, grad, statistics, attention);
  }
};

}  // namespace

const AttentionBackend& attention_backend() {
  static const TiledAttention instance;
  return instance;
}

}  // namespace leanops::cpu::CPU_CAPABILITY
