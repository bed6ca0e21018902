#include "ops/bias_add/args.h"
#include "ops/bias_dropout_add/args.h"
#include "ops/common/checks.h"
#include "ops/common/devices.h"
#include "ops/common/private_op.h"
#include "ops/common/rows.h"
#include "ops/common/torch_internals.h"
#include "ops/gemm/matrix.h"
#include "ops/lora_linear/args.h"

namespace leanops::ops::lora_linear {
namespace {

void check_saved(const Saved& saved, const at::Tensor& grad) {
  const int64_t out = grad.size(-1);
  check_storage(kOp, "the gradient", grad);
  check_unchanged("x", saved.x, with_width(grad.sizes(), saved.in));
  check_unchanged("weight", saved.weight, {out, saved.in});
  check_unchanged("down", saved.down, {saved.rank, saved.in});
  check_unchanged("up", saved.up, {out, saved.rank});
  if (!saved.adapters) return;
  const int64_t rows = saved.ran_kernels ? saved.adapters->size(0) : saved.rank;
  check_unchanged("the copy of the adapters", saved.adapters, {rows, saved.in + out});
}

/// The parts of the adapters' copy, or of its gradient.
at::Tensor down_in(const at::Tensor& adapters, const Saved& saved) {
  return adapters.narrow(0, 0, saved.rank).narrow(1, 0, saved.in);
}

at::Tensor up_in(const at::Tensor& adapters, const Saved& saved) {
  return adapters.narrow(0, 0, saved.rank).narrow(1, saved.in, adapters.size(1) - saved.in).t();
}

gemm::SavedGemm saved_base_gemm(const Saved& saved) {
  return {
      saved.x, saved.weight ? Tensors{*saved.weight} : Tensors{}, {}, saved.in, saved.dtype_id, saved.is_column_major};
}

at::Tensor rows_of(const at::Tensor& tensor) {
  return tensor.reshape({row_count(tensor.sizes()), tensor.size(-1)});
}

/// Adds the adapter's gradients to those of the base GEMM. If `is_recorded`, every call can be differentiated or
/// batched.
void add_by_gemms(const Saved& saved, const at::Tensor& grad, const at::Tensor& grad_saved_low,
                  const WantedGradients& wanted, bool is_recorded, Gradients& results) {
  const at::ScalarType gemm_dtype = saved.dtype();
  const auto matmul = [&](const at::Tensor& left, const at::Tensor& right, at::ScalarType dtype) {
    using gemm::Matrix;
    return is_recorded ? left.mm(right).to(dtype)
                       : gemm::multiply(Matrix::of(left), Matrix::of(right), {}, dtype, {left.size(0), right.size(1)});
  };
  const auto unpadded = [&](const at::Tensor& thin) { return rows_of(thin).narrow(1, 0, saved.rank); };

  at::Tensor grad_low = grad_saved_low.defined() ? unpadded(grad_saved_low) : at::Tensor();
  if (grad.defined()) {
    const at::Tensor upstream = rows_of(grad);
    if (wanted.up) results.up = matmul(upstream.t(), scaled(unpadded(*saved.low), saved.scale), *wanted.up);
    if (wanted.x || wanted.down) {
      const at::Tensor up = saved.up ? saved.up->to(gemm_dtype) : up_in(*saved.adapters, saved).contiguous();
      grad_low = gemm::sum_of(scaled(matmul(upstream, up, gemm_dtype), saved.scale), grad_low);
    }
  }
  if (!grad_low.defined()) return;
  if (wanted.down) results.down = matmul(grad_low.t(), rows_of(dropped(*saved.x, saved.mask)), *wanted.down);
  if (wanted.x) {
    const at::Tensor down = saved.down ? saved.down->to(gemm_dtype) : down_in(*saved.adapters, saved).contiguous();
    const at::Tensor share =
        matmul(grad_low, down, gemm_dtype).view(with_width((grad.defined() ? grad : grad_saved_low).sizes(), saved.in));
    results.x = call(bias_dropout_add::Args{share, std::nullopt, if_defined(results.x), saved.mask,
                                            static_cast<int64_t>(Activation::kNone)});
  }
}

bool needs_recording(const BackwardArgs& args) {
  return c10::GradMode::is_enabled() || !args.grad.defined() || !is_direct(args.grad) || args.grad_low.defined() ||
         args.grad_adapters.defined();
}

bool runs_kernels(const BackwardArgs& args) {
  return kWithCuda && args.saved.ran_kernels && !needs_recording(args);
}

/// The same arguments, with the gradient as the GEMMs read it.
BackwardArgs downcast(BackwardArgs args) {
  if (!args.grad.defined()) return args;
  check_saved(args.saved, args.grad);
  const at::ScalarType dtype = args.saved.dtype();
  // Several GEMMs read it, so any copy that they need is made once. With no stage, the epilogue's backward only rounds,
  // and unlike ATen's cast it can be replayed.
  args.grad = needs_recording(args)
                  ? args.grad.to(dtype)
                  : bias_dropout_add::gradients({args.grad, {}, {}, {}, 0, dtype, {}})[0].contiguous();
  return args;
}

/// Adds all that the GPU's kernels have not given.
void complete(const BackwardArgs& args, const at::Tensor& exact_grad, Gradients& results) {
  const auto& [saved, grad, grad_low, grad_adapters, grad_copies, wanted] = args;
  const std::array of_base{saved.weight && !runs_kernels(args) ? wanted.x : std::nullopt, wanted.weight};
  const std::vector<at::Tensor> from_base = saved_base_gemm(saved).gradients(grad, {{}, grad_copies.weight}, of_base);
  results.weight = from_base[1];
  if (!runs_kernels(args)) {
    results.x = from_base[0];
    add_by_gemms(saved, grad, grad_low, wanted, needs_recording(args), results);
  }
  results.x = gemm::sum_of(results.x, grad_copies.x);
  if (grad_adapters.defined()) {
    if (wanted.down) results.down = gemm::sum_of(results.down, down_in(grad_adapters, saved).to(*wanted.down));
    if (wanted.up) results.up = gemm::sum_of(results.up, up_in(grad_adapters, saved).to(*wanted.up));
  }
  if (wanted.bias && grad.defined()) {
    results.bias = call(bias_add::BackwardArgs{exact_grad, grad.dim() - 1, *wanted.bias, /*cublas=*/false});
  }
  results.base = exact_grad;
}

}  // namespace

void check_unchanged(const char* name, const OptionalTensor& tensor, at::IntArrayRef shape) {
  if (!tensor) return;
  LEANOPS_CHECK_VALUE(tensor->sizes() == shape, kOp, name, " must still be ", shape, " in backward, but got ",
                      tensor->sizes());
  check_storage(kOp, name, *tensor);
}

Saved Saved::of(const Args& args, const Args::Result& result) {
  const auto& [y, low, x_copy, weight_copy, adapters, adapters_by_gemms] = result;
  const bool for_x = args.x.requires_grad(), for_down = args.down.requires_grad();
  Saved saved{};
  if (for_down || (args.weight && args.weight->requires_grad())) saved.x = x_copy.defined() ? x_copy : args.x;
  if (for_x) saved.weight = weight_copy.defined() ? weight_copy : args.weight;
  const bool are_rounded = args.rounds_adapters_to(low.scalar_type());
  if (for_x && !are_rounded) saved.down = args.down;
  if ((for_x || for_down) && !are_rounded) saved.up = args.up;
  if (for_x || for_down) saved.mask = args.mask;
  if (args.up.requires_grad()) saved.low = low;
  saved.ran_kernels = adapters.defined();
  if (saved.ran_kernels || for_x || for_down)
    saved.adapters = if_defined(saved.ran_kernels ? adapters : adapters_by_gemms);
  saved.scale = args.scale;
  saved.in = args.x.size(-1);
  saved.rank = args.down.size(0);
  saved.dtype_id = static_cast<int64_t>(low.scalar_type());
  saved.is_column_major = args.weight && !args.weight->is_contiguous() && args.weight->stride(0) == 1;
  return saved;
}

Several<Gradients> gradients_together(c10::ArrayRef<BackwardArgs> adapters) {
  const internals::WithoutAutocast guard;
  Several<BackwardArgs> cast;
  for (const BackwardArgs& args : adapters) cast.push_back(downcast(args));
  Several<Gradients> all(cast.size());
  if constexpr (kWithCuda) {
    if (!cast.empty() && std::all_of(cast.begin(), cast.end(), runs_kernels)) {
      all = gradients_on_cuda(cast);
    } else {
      for (size_t i = 0; i < cast.size(); ++i) {
        if (runs_kernels(cast[i])) all[i] = gradients_on_cuda(cast[i])[0];
      }
    }
  }
  for (size_t i = 0; i < cast.size(); ++i) complete(cast[i], adapters[i].grad, all[i]);
  return all;
}

}  // namespace leanops::ops::lora_linear
