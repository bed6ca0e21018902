#include "ops/cpu/bias_gradient.h"
#include "ops/cpu/epilogue.h"
#include "ops/cpu/levels.h"
#include "ops/cpu/norm.h"

namespace leanops::cpu::CPU_CAPABILITY {
namespace {

class CpuBackend final : public Backend {
  void mask(const at::Tensor& kept, const Mask& mask) const override {
    const int64_t keys = kept.size(0), numel = kept.numel() / keys;
    MaskSource source(mask, MemoryOrder(kept.sizes().slice(1)));
    for (int64_t k = 0; k < keys; ++k) {
      source.rule.key = static_cast<const math::Key*>(mask.key->const_data_ptr())[k];
      uint8_t* out = static_cast<uint8_t*>(kept.mutable_data_ptr()) + k * numel;
      for_each_masked_span(numel, source, [out] {
        return [out](int64_t flat, int64_t count, const uint8_t* bytes) {
          std::transform(bytes, bytes + count, out + flat, [](uint8_t byte) { return byte & 1; });
        };
      });
    }
  }

  void epilogue(const at::Tensor& y, const Epilogue& epilogue) const override {
    run_epilogue<Direction::kForward>(y, {}, epilogue.x, epilogue.residual, epilogue);
  }

  void epilogue_backward(const at::Tensor& grad_x, const at::Tensor& grad_bias, const at::Tensor& grad,
                         const Epilogue& epilogue) const override {
    run_epilogue<Direction::kBackward>(grad_x, grad_bias, grad, epilogue.x, epilogue);
  }

  void bias_gradient(const at::Tensor& sums, const at::Tensor& grad, int64_t dim) const override {
    with_dtype(sums.scalar_type() == at::kDouble ? at::kDouble : grad.scalar_type(),
               [&](auto type) { run_bias_gradient<decltype(type)>(sums, grad, dim); });
  }

  void norm(const at::Tensor& normed, const Epilogue& epilogue, const Norm& norm) const override {
    (norm.statistics.scalar_type() == at::kDouble ? run_norm<double> : run_norm<float>)(normed, epilogue, norm);
  }

  void norm_backward(const NormGradients& gradients, const at::Tensor& grad_normed, const at::Tensor& grad_total,
                     const Mask& mask, const Norm& norm) const override {
    const auto run =
        norm.statistics.scalar_type() == at::kDouble ? run_norm_backward<double> : run_norm_backward<float>;
    run(gradients, grad_normed, grad_total, mask, norm);
  }
};

}  // namespace

const Backend& backend() {
  static const CpuBackend instance;
  return instance;
}

}  // namespace leanops::cpu::CPU_CAPABILITY
