#include "ops/bias_dropout_add/args.h"
#include "ops/common/private_op.h"
#include "ops/common/rows.h"
#include "ops/cuda/call.h"
#include "ops/gemm/matrix.h"
#include "ops/lora_linear/args.h"
#include "ops/lora_linear/cuda/launch.h"
#include "ops/vendor/alignment.h"

namespace leanops::cuda::lora {

void list_pointers(Forward& args, Pointers& list) {
  list(args.down.buffer, args.up.buffer, args.x, args.addend, args.adapters, args.low, args.y, args.mask);
}

void list_pointers(Backward& args, Pointers& list) {
  list(args.grad, args.x, args.low, args.adapters, args.grad_x, args.grad_down.buffer, args.grad_up.buffer, args.mask);
}

template <class Pass>
void list_pointers(Together<Pass>& all, Pointers& list) {
  list(all.each);
}

}  // namespace leanops::cuda::lora

namespace leanops::ops::lora_linear {
namespace {

namespace kernels = cuda::lora;

/// The tensor itself if a kernel can read it in vectors of this dtype, or else a copy.
at::Tensor dense_and_aligned(const OptionalTensor& tensor, at::ScalarType dtype) {
  if (!tensor) return {};
  const bool fits = tensor->scalar_type() == dtype && tensor->is_contiguous() && gemm::has_stored_elements(*tensor) &&
                    vendor::is_dense_and_aligned(*tensor);
  return fits ? *tensor : at::empty(tensor->sizes(), tensor->options().dtype(dtype)).copy_(*tensor);
}

at::Tensor with_values(const at::Tensor& adapter) {
  return gemm::has_stored_elements(adapter) ? adapter : dense_and_aligned(adapter, adapter.scalar_type());
}

kernels::Adapter adapter_of(cuda::Call& call, const at::Tensor& matrix, int64_t rank_dim) {
  if (!matrix.defined()) return {};
  return {call.elements(matrix), matrix.stride(rank_dim), matrix.stride(1 - rank_dim)};
}

kernels::Sizes sizes_of(const at::Tensor& wide, int64_t in, int64_t out, int64_t rank) {
  return {row_count(wide.sizes()), static_cast<int>(in), static_cast<int>(out), static_cast<int>(rank),
          cuda::dtype_of(wide)};
}

cuda::MaskArgs mask_of(cuda::Call& call, const Mask& mask, at::IntArrayRef shape) {
  return call.mask(mask, mask.drops() ? MemoryOrder(shape).walk(mask) : Walk::standing_still());
}

/// Gathers passes, and launches those together that can be.
template <class Pass>
class Launches {
 public:
  using Launcher = void (*)(const kernels::Together<Pass>&, const cuda::Launch&);

  Launches(const at::Tensor& any, Launcher launcher) : call(any), launcher_(launcher) {}

  /// Keeps the tensor alive until the launch.
  at::Tensor kept(at::Tensor tensor) { return kept_alive_.emplace_back(std::move(tensor)); }

  void add(const Pass& pass) {
    const bool fits = all_.count < all_.kMost && pass.sizes.padded_rank() == all_.each[0].sizes.padded_rank();
    if (!fits) launch();
    all_.each[all_.count++] = pass;
  }

  void launch() {
    if (all_.count > 0) call.launch(launcher_, std::exchange(all_, {}));
  }

  cuda::Call call;

 private:
  Launcher launcher_;
  kernels::Together<Pass> all_{};
  c10::SmallVector<at::Tensor, 4 * kMostTogether> kept_alive_;
};

bool adds_base(const Args& args) {
  return args.base && args.base->scalar_type() == args.x.scalar_type();
}

Outputs add_forward(const Args& args, Launches<kernels::Forward>& launches) {
  cuda::Call& call = launches.call;
  const at::ScalarType dtype = args.x.scalar_type();
  const at::Tensor x = launches.kept(dense_and_aligned(args.x, dtype));
  const at::Tensor addend = launches.kept(dense_and_aligned(adds_base(args) ? args.base : args.bias, dtype));
  const at::Tensor down = launches.kept(with_values(args.down)), up = launches.kept(with_values(args.up));
  const kernels::Sizes sizes = sizes_of(x, x.size(-1), up.size(0), down.size(0));
  Outputs out{at::empty(with_width(x.sizes(), sizes.out), x.options()),
              at::empty(with_width(x.sizes(), sizes.padded_rank()), x.options()),
              at::empty({sizes.padded_rank(), sizes.in + sizes.out}, x.options()),
              {}};
  launches.add({sizes, adapter_of(call, down, 0), adapter_of(call, up, 1), call.input(x).data, call.input(addend).data,
                adds_base(args) ? sizes.out : 0, call.output(out.adapters).data, call.output(out.low).data,
                args.is_unread ? nullptr : call.output(out.y).data, static_cast<float>(args.scale), args.mask.drops(),
                mask_of(call, args.mask, x.sizes())});
  return out;
}

Gradients add_backward(const BackwardArgs& args, Launches<kernels::Backward>& launches) {
  const auto& [saved, grad, grad_low, grad_adapters, grad_copies, wanted] = args;
  if (!wanted.x && !wanted.down && !wanted.up) return {};
  cuda::Call& call = launches.call;
  const kernels::Sizes sizes = sizes_of(grad, saved.in, grad.size(-1), saved.rank);
  // Hooks on saved tensors may give back anything.
  check_unchanged("the low-rank activation", saved.low, with_width(grad.sizes(), sizes.padded_rank()));
  check_unchanged("the copy of the adapters", saved.adapters, {sizes.padded_rank(), sizes.in + sizes.out});
  const auto input = [&](const OptionalTensor& tensor) {
    return call.input(launches.kept(dense_and_aligned(tensor, args.saved.dtype()))).data;
  };
  const at::DimVector shape = with_width(grad.sizes(), saved.in);

  Gradients out;
  if (wanted.x) out.x = at::empty(shape, grad.options());
  if (wanted.down) out.down = at::empty({sizes.rank, sizes.in}, grad.options().dtype(wanted.down));
  if (wanted.up) out.up = at::empty({sizes.out, sizes.rank}, grad.options().dtype(wanted.up));
  launches.add({sizes, input(grad), wanted.down ? input(saved.x) : nullptr, input(saved.low), input(saved.adapters),
                call.output(out.x).data, adapter_of(call, out.down, 0), adapter_of(call, out.up, 1),
                static_cast<float>(saved.scale), saved.mask.drops(), mask_of(call, saved.mask, shape)});
  return out;
}

}  // namespace

bool has_cuda_kernels(const Args& args) {
  const auto fits = [](int64_t width) {
    return width > 0 && width <= kernels::kMostWidth && width % cuda::kVecSize == 0;
  };
  const int64_t rank = args.down.size(0);
  bool takes = args.x.is_cuda() && args.x.element_size() == 2 && args.x.numel() > 0 && fits(args.x.size(-1)) &&
               fits(args.up.size(0)) && rank > 0 && rank <= kernels::kMostRank;
  if (!takes) return false;
  const c10::cuda::CUDAGuard guard(args.x.device());
  cuda::launch_with({}, [&](const cuda::Launch& launch) { takes = kernels::has_kernels(launch); });
  return takes;
}

Several<Outputs> run_on_cuda(c10::ArrayRef<Args> adapters) {
  Launches<kernels::Forward> launches(adapters[0].x, kernels::launch_forward);
  Several<Outputs> all;
  for (const Args& args : adapters) all.push_back(add_forward(args, launches));
  launches.launch();
  for (size_t i = 0; i < all.size(); ++i) {
    const Args& args = adapters[i];
    at::Tensor& y = all[i].y;
    if (args.weight && !args.is_unread) {
      y = gemm::multiply_onto(y, gemm::Matrix::of(args.x), gemm::Matrix::of(*args.weight).t());
    } else if (args.base && !adds_base(args)) {
      y = call(bias_dropout_add::Args{y, std::nullopt, args.base, {}, 0});  // ATen's sum could not be replayed.
    }
  }
  return all;
}

Several<Gradients> gradients_on_cuda(c10::ArrayRef<BackwardArgs> adapters) {
  Launches<kernels::Backward> launches(adapters[0].grad, kernels::launch_backward);
  Several<Gradients> all;
  for (const BackwardArgs& args : adapters) all.push_back(add_backward(args, launches));
  launches.launch();
  for (size_t i = 0; i < all.size(); ++i) {
    const auto& [saved, grad, grad_low, grad_adapters, grad_copies, wanted] = adapters[i];
    if (wanted.x && saved.weight) {
      all[i].x = gemm::multiply_onto(all[i].x, gemm::Matrix::of(grad), gemm::Matrix::of(*saved.weight));
    }
  }
  return all;
}

}  // namespace leanops::ops::lora_linear
