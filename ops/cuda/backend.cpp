#include "ops/backend.h"

#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include "ops/cuda/arguments.h"
#include "ops/vendor/cublas_bias.h"

namespace leanops::cuda {
namespace {

using math::Direction;

EpilogueArgs epilogue_args(Call& call, const at::Tensor& out, const at::Tensor& first, const at::Tensor& second,
                           const Epilogue& epilogue, const MemoryOrder& order, const Walk& mask_walk) {
  call.has_rows_of(first.numel());
  const Operand bias = call.bias(epilogue.bias, order, epilogue.dim);
  const bool bias_repeats = !bias.buffer.data || bias.walk.axes[bias.walk.rank - 1].stride == 0;
  call.is_regular_if(bias_repeats);
  return {call.output(out),
          first.numel(),
          epilogue.stages(),
          call.operand(first, order),
          call.operand(second, order),
          bias,
          bias_repeats,
          call.mask(epilogue.mask, mask_walk)};
}

void run_epilogue(Direction direction, const at::Tensor& out, const at::Tensor& first, const at::Tensor& second,
                  const Epilogue& epilogue) {
  Call call(out);
  const MemoryOrder order(out);
  const Walk mask_walk = order.walk(epilogue.mask);
  EpilogueArgs args = epilogue_args(call, out, first, second, epilogue, order, mask_walk);
  const auto crossing = epilogue.mask.drops() ? crossing_of(mask_walk) : std::nullopt;
  if (!crossing) return call.launch([&](const Launch& launch) { launch_epilogue(direction, args, launch); });
  call.has_rows_of(crossing->columns);
  args.bias.packed &= crossing->columns % kPack == 0;
  call.launch([&](const Launch& launch) {
    launch_crossed_epilogue(direction, args, crossing->rows, crossing->columns, launch);
  });
}

void run_column_sums(const at::Tensor& out, const at::Tensor& sums, const at::Tensor& grad, const Epilogue& epilogue,
                     const MemoryOrder& order, int64_t step) {
  Call call(grad);
  const EpilogueArgs args = epilogue_args(call, out, grad, epilogue.x, epilogue, order, order.walk(epilogue.mask));
  const Buffer sums_buffer = call.elements(sums);
  if (sums_by_runs(step)) call.has_rows_of(step);
  call.launch([&](const Launch& launch) { launch_column_sums(args, sums_buffer, sums.numel(), step, launch); });
}

NormArgs norm_args(Call& call, const Mask& mask, const Norm& norm) {
  const int64_t width = norm.total.size(-1);
  call.has_rows_of(width);
  return {call.input(norm.total),
          call.input(norm.weight),
          call.elements(norm.statistics).data,
          norm.total.numel() / width,
          width,
          norm.centred(),
          mask.drops(),
          call.mask(mask, MemoryOrder(norm.total).walk(mask))};
}

class CudaBackend final : public Backend {
  void mask(const at::Tensor& kept, const Mask& mask) const override {
    Call call(kept);
    const MaskArgs args = call.mask(mask, MemoryOrder(kept.sizes().slice(1)).walk(mask));
    call.launch([&](const Launch& launch) {
      launch_dropout_mask(kept.mutable_data_ptr<bool>(), kept.size(0), kept.numel() / kept.size(0), args,
                          launch.stream);
    });
  }

  void epilogue(const at::Tensor& y, const Epilogue& epilogue) const override {
    run_epilogue(Direction::kForward, y, epilogue.x, epilogue.residual, epilogue);
  }

  void epilogue_backward(const at::Tensor& grad_x, const at::Tensor& grad_bias, const at::Tensor& grad,
                         const Epilogue& epilogue) const override {
    if (!grad_bias.defined()) return run_epilogue(Direction::kBackward, grad_x, grad, epilogue.x, epilogue);
    run_column_sums(grad_x, grad_bias, grad, epilogue, order_for(grad_x, grad), 1);
  }

  void bias_gradient(const at::Tensor& sums, const at::Tensor& grad, int64_t dim) const override {
    const MemoryOrder order(grad);
    run_column_sums({}, sums, grad, {}, order, order.step_of(dim));
  }

  void norm(const at::Tensor& normed, const Epilogue& epilogue, const Norm& norm) const override {
    Call call(normed);
    const NormForwardArgs args{norm_args(call, epilogue.mask, norm),
                               call.input(epilogue.x),
                               call.input(epilogue.bias),
                               call.input(epilogue.residual),
                               call.input(norm.bias),
                               call.output(normed),
                               norm.eps};
    call.launch([&](const Launch& launch) { launch_norm(args, launch); });
  }

  void norm_backward(const NormGradients& gradients, const at::Tensor& grad_normed, const at::Tensor& grad_total,
                     const Mask& mask, const Norm& norm) const override {
    Call call(grad_normed);
    const NormBackwardArgs args{
        norm_args(call, mask, norm),
        call.input(grad_normed),
        call.input(grad_total),
        call.output(gradients.x),
        call.output(gradients.residual),
        {call.elements(gradients.bias), call.elements(gradients.norm_weight), call.elements(gradients.norm_bias)}};
    call.launch([&](const Launch& launch) { launch_norm_backward(args, launch); });
  }

  void cublas_bias_add(const at::Tensor& y, const Epilogue& bias_add) const override {
    vendor::cublas_bias_add(y, bias_add.x, bias_add.bias, bias_add.dim);
  }

  void cublas_bias_gradient(const at::Tensor& sums, const at::Tensor& grad, int64_t dim) const override {
    vendor::cublas_bias_gradient(sums, grad, dim);
  }

  bool is_capturing(at::Device device) const override {
    const c10::cuda::CUDAGuard guard(device);
    return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
  }

  std::optional<math::Key> draw_on_host(at::Device device,
                                        const std::optional<at::Generator>& generator) const override {
    // A graph's generator state lives on the device, and changes with each replay.
    if (is_capturing(device)) return std::nullopt;
    auto* state = at::get_generator_or_default<at::CUDAGeneratorImpl>(
        generator, at::cuda::detail::getDefaultCUDAGenerator(device.index()));
    const std::lock_guard<std::mutex> lock(state->mutex_);
    constexpr uint64_t kRandintOffsets = 4;
    const auto [seed, offset] = state->philox_engine_inputs(kRandintOffsets);
    return key_drawn_at(seed, offset);
  }
};

const CudaBackend instance;
const BackendRegistration registration(at::kCUDA, instance);

}  // namespace
}  // namespace leanops::cuda
