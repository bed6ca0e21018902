#include "ops/cpu/levels.h"
#include "ops/cpu/masked_spans.h"
#include "ops/cpu/operands.h"
#include "ops/gated/job.h"
#include "ops/math/gated.h"

namespace leanops::cpu::CPU_CAPABILITY {
namespace {

/// at::vec's exp is a library call, and backward makes two for each vector.
struct GateMath : VecMath {
  static LEANOPS_INLINE Vec<double> exp(const Vec<double>& a) { return a.exp(); }
  /// `exp2` holds above 0 too, up to 128, where it gives inf.
  static LEANOPS_INLINE Vec<float> exp(const Vec<float>& a) {
    return exp2(at::vec::clamp_max(a * Vec<float>(math::kLog2E), Vec<float>(128)));
  }
};

struct GatedOperands {
  GatedOperands(const ops::gated::Job& job, const ops::gated::Targets& out, const MemoryOrder& order)
      : grad(job.grad, order),
        gate(job.gate, order),
        up(job.up, order),
        mask(job.mask, order),
        activation(job.activation),
        first(out.first),
        second(out.second),
        width(out.are_halves ? job.gate.size(-1) : job.gate.numel()) {}

  Source grad, gate, up;
  MaskSource mask;
  math::Activation activation;
  Target first, second;
  int64_t width;  // of the targets' rows, each of which is followed by row padding as wide
};

/// Runs one thread's share of a gated activation. T is the compute type.
template <class T>
class GatedKernel {
 public:
  explicit GatedKernel(const GatedOperands& operands)
      : operands_(operands), grad_(operands.grad), gate_(operands.gate), up_(operands.up) {}

  void operator()(int64_t flat, int64_t count, const uint8_t* kept) {
    using V = Vec<T>;
    const T *grad = grad_.read(flat, count), *gate = gate_.read(flat, count), *up = up_.read(flat, count);
    const V scale(static_cast<T>(operands_.mask.scale));
    const bool drops = operands_.mask.drops, is_backward = operands_.grad.data != nullptr;
    const math::Activation activation = operands_.activation;
    alignas(64) T first[kSpan], second[kSpan];
    for (int64_t i = 0; i < count; i += V::size()) {
      const V factor = drops ? factor_at(kept + i, scale) : V(1), z = V::loadu(gate + i), other = V::loadu(up + i);
      if (is_backward) {
        const auto gradients = math::gated_gradients<GateMath>(activation, z, other, factor, V::loadu(grad + i));
        gradients.gate.store(first + i);
        gradients.up.store(second + i);
      } else {
        math::gated<GateMath>(activation, z, other, factor).store(first + i);
      }
    }
    const int64_t width = operands_.width;
    for (int64_t done = 0; done < count;) {
      const int64_t row = (flat + done) / width, length = std::min(count - done, (row + 1) * width - flat - done);
      operands_.first.write(flat + done + row * width, first + done, length);
      operands_.second.write(flat + done + row * width, second + done, length);
      done += length;
    }
  }

 private:
  const GatedOperands& operands_;
  Reader<T> grad_, gate_, up_;
};

void run_gated(const ops::gated::Job& job, const ops::gated::Targets& out) {
  const GatedOperands operands(job, out, out.order());
  const auto run_in = [&](auto type) {
    for_each_masked_span(job.gate.numel(), operands.mask, [&] { return GatedKernel<decltype(type)>(operands); });
  };
  compute_dtype(job.grad, job.gate, job.up, out.first, out.second) == at::kDouble ? run_in(double{}) : run_in(float{});
}

}  // namespace
}  // namespace leanops::cpu::CPU_CAPABILITY

namespace leanops::cpu {

template <>
void run_at<kLevel>(const ops::gated::Job& job, const ops::gated::Targets& out) {
  CPU_CAPABILITY::run_gated(job, out);
}

}  // namespace leanops::cpu
