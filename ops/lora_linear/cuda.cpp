#include "ops/common/rows.h"
#include "ops/cuda/call.h"
#include "ops/linear/matrix.h"
#include "ops/lora_linear/args.h"
#include "ops/lora_linear/cuda/launch.h"
#include "ops/vendor/alignment.h"

namespace leanops::ops::lora_linear {
namespace {

namespace kernels = cuda::lora;

/// The tensor itself if a kernel can read it in vectors of this dtype, or else a copy.
at::Tensor dense_and_aligned(const OptionalTensor& tensor, at::ScalarType dtype) {
  if (!tensor) return {};
  const bool fits = tensor->scalar_type() == dtype && tensor->is_contiguous() && linear::has_stored_elements(*tensor) &&
                    vendor::is_dense_and_aligned(*tensor);
  return fits ? *tensor : at::empty(tensor->sizes(), tensor->options().dtype(dtype)).copy_(*tensor);
}

at::Tensor with_values(const at::Tensor& adapter) {
  return linear::has_stored_elements(adapter) ? adapter : dense_and_aligned(adapter, adapter.scalar_type());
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

bool kernels_take(const Args& args, cuda::Call& call) {
  const auto fits = [](int64_t width) {
    return width > 0 && width <= kernels::kMostWidth && width % cuda::kVecSize == 0;
  };
  const int64_t rank = args.down.size(0);
  bool takes = args.x.element_size() == 2 && args.x.numel() > 0 && fits(args.x.size(-1)) && fits(args.up.size(0)) &&
               rank > 0 && rank <= kernels::kMostRank;
  if (takes) call.launch([&](const cuda::Launch& launch) { takes = kernels::has_kernels(launch); });
  return takes;
}

}  // namespace

std::optional<Outputs> run_on_cuda(const Args& args) {
  cuda::Call call(args.x);
  if (!kernels_take(args, call)) return std::nullopt;
  const at::ScalarType dtype = args.x.scalar_type();
  const bool adds_base = args.base && args.base->scalar_type() == dtype;
  const at::Tensor x = dense_and_aligned(args.x, dtype),
                   addend = dense_and_aligned(adds_base ? args.base : args.bias, dtype);
  const at::Tensor down = with_values(args.down), up = with_values(args.up);
  const kernels::Sizes sizes = sizes_of(x, x.size(-1), up.size(0), down.size(0));
  Outputs out{at::empty(with_width(x.sizes(), sizes.out), x.options()),
              at::empty(with_width(x.sizes(), sizes.padded_rank()), x.options()),
              at::empty({sizes.padded_rank(), sizes.in + sizes.out}, x.options())};
  const kernels::Forward forward{sizes,
                                 adapter_of(call, down, 0),
                                 adapter_of(call, up, 1),
                                 call.input(x).data,
                                 call.input(addend).data,
                                 adds_base ? sizes.out : 0,
                                 call.output(out.adapters).data,
                                 call.output(out.low).data,
                                 call.output(out.y).data,
                                 static_cast<float>(args.scale),
                                 args.mask.drops(),
                                 mask_of(call, args.mask, x.sizes())};
  call.launch([&](const cuda::Launch& launch) { kernels::launch_forward(forward, launch); });
  if (args.weight) {
    out.y = linear::multiply_onto(out.y, linear::Matrix::of(x), linear::Matrix::of(*args.weight).t());
  } else if (!adds_base) {
    out.y = added_to(*args.base, out.y);
  }
  return out;
}

Gradients gradients_on_cuda(const Saved& saved, const at::Tensor& grad, const WantedGradients& wanted) {
  if (!wanted.x && !wanted.down && !wanted.up) return {};
  cuda::Call call(grad);
  const at::ScalarType dtype = saved.dtype();
  const kernels::Sizes sizes = sizes_of(grad, saved.in, grad.size(-1), saved.rank);
  // Hooks on saved tensors may give back anything.
  check_unchanged("the low-rank activation", saved.low, with_width(grad.sizes(), sizes.padded_rank()));
  check_unchanged("the copy of the adapters", saved.adapters, {sizes.padded_rank(), sizes.in + sizes.out});
  const at::Tensor upstream = dense_and_aligned(grad, dtype),
                   x = wanted.down ? dense_and_aligned(saved.x, dtype) : at::Tensor();
  const at::Tensor low = dense_and_aligned(saved.low, dtype), adapters = dense_and_aligned(saved.adapters, dtype);
  const at::DimVector shape = with_width(grad.sizes(), saved.in);

  Gradients out;
  if (wanted.x) out.x = at::empty(shape, upstream.options());
  if (wanted.down) out.down = at::empty({sizes.rank, sizes.in}, upstream.options().dtype(wanted.down));
  if (wanted.up) out.up = at::empty({sizes.out, sizes.rank}, upstream.options().dtype(wanted.up));
  const kernels::Backward backward{sizes,
                                   call.input(upstream).data,
                                   call.input(x).data,
                                   call.input(low).data,
                                   call.input(adapters).data,
                                   call.output(out.x).data,
                                   adapter_of(call, out.down, 0),
                                   adapter_of(call, out.up, 1),
                                   static_cast<float>(saved.scale),
                                   saved.mask.drops(),
                                   mask_of(call, saved.mask, shape)};
  call.launch([&](const cuda::Launch& launch) { kernels::launch_backward(backward, launch); });
  if (wanted.x && saved.weight) {
    out.x = linear::multiply_onto(out.x, linear::Matrix::of(upstream), linear::Matrix::of(*saved.weight));
  }
  return out;
}

}  // namespace leanops::ops::lora_linear
