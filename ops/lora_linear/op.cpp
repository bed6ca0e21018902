#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>
#include <leanops/lora_linear.h>

#include <cmath>

#include "autograd/lora_linear.h"
#include "ops/common/checks.h"
#include "ops/common/devices.h"
#include "ops/common/private_op.h"
#include "ops/common/rows.h"
#include "ops/common/torch_internals.h"
#include "ops/dropout/args.h"
#include "ops/gemm/matrix.h"
#include "ops/linear/args.h"
#include "ops/lora_linear/args.h"

namespace leanops::ops::lora_linear {
namespace {

using gemm::Matrix;

linear::Args base_gemm(const Args& args) {
  return {{args.x, {*args.weight}}, {or_undefined(args.bias)}, std::nullopt, Activation::kNone, {}};
}

/// The dtype and order in memory in which a GEMM reads an adapter, and so writes its gradient.
at::Tensor as_factor(const at::Tensor& adapter, at::ScalarType dtype) {
  return adapter.to(dtype).contiguous();
}

/// The steps of the definition, below autograd, on x, a weight and a bias of the GEMM's dtype.
Outputs run_by_gemms(const Args& args) {
  const at::ScalarType dtype = args.x.scalar_type();
  const auto times_transpose = [&](const at::Tensor& rows, const at::Tensor& adapter) {
    return gemm::multiply(Matrix::of(rows), Matrix::of(adapter).t(), {}, dtype,
                          with_width(rows.sizes(), adapter.size(0)));
  };
  const at::Tensor down = as_factor(args.down, dtype), up = as_factor(args.up, dtype);
  const at::Tensor adapters = args.rounds_adapters_to(dtype) ? at::cat({down, up.t()}, 1) : at::Tensor();
  const at::Tensor low = times_transpose(dropped(args.x, args.mask), down);
  if (args.is_unread && args.weight) return {low.new_empty(with_width(low.sizes(), up.size(0))), low, {}, adapters};
  const at::Tensor base = args.base ? *args.base : base_gemm(args).run()[0];
  return {added_to(base, times_transpose(scaled(low, args.scale), up)), low, {}, adapters};
}

Several<Outputs> run_downcast(c10::ArrayRef<Args> adapters) {
  if constexpr (kWithCuda) {
    if (std::all_of(adapters.begin(), adapters.end(), has_cuda_kernels)) return run_on_cuda(adapters);
  }
  Several<Outputs> all;
  for (const Args& args : adapters) all.push_back(run_by_gemms(args));
  return all;
}

/// The arguments with x, the weight and the bias in this dtype, once the copier has run.
Args downcast(Args args, at::ScalarType dtype, gemm::Copier& copier) {
  if (const at::Tensor x = args.x; x.scalar_type() != dtype) {
    args.x = at::empty(x.sizes(), x.options().dtype(dtype));
    copier.add(Matrix::of(x), Matrix::of(args.x));
  }
  if (const OptionalTensor& weight = args.weight; weight && weight->scalar_type() != dtype) {
    args.weight = copier.joined(Matrix::of(*weight), dtype, weight->size(0), weight->size(1)).holder;
  }
  if (args.bias) args.bias = copier.vector(*args.bias, dtype);
  return args;
}

at::Tensor if_copied(const OptionalTensor& cast, const OptionalTensor& given) {
  return cast && !cast->is_same(*given) ? *cast : at::Tensor();
}

at::Tensor public_op(const at::Tensor& x, const at::Tensor& weight, const OptionalTensor& bias, const at::Tensor& down,
                     const at::Tensor& up, double scale, double p, bool training, const OptionalTensor& key,
                     const std::optional<at::Generator>& generator, at::OptionalSymIntArrayRef global_size,
                     at::OptionalSymIntArrayRef global_offset) {
  Args args{x, weight, if_defined(bias), std::nullopt, down, up, scale, {}};
  args.check();
  args.mask = mask_for(kOp, x, p, training, key, generator, {{}, global_size, global_offset});
  return all_are_direct(args) ? autograd::LoraLinear::record_if_needed(args)[0] : args.definition();
}

}  // namespace

at::Tensor dropped(const at::Tensor& x, const Mask& mask) {
  return mask.drops() ? call(dropout::Args{x, mask}) : x;
}

at::ScalarType Args::dtype() const {
  return internals::autocast_dtype(x);
}

void Args::check() const {
  const ReferenceOperand reference(kOp, "x", x);
  LEANOPS_CHECK_VALUE(x.dim() > 0, kOp, "x must have a dimension to multiply along, but it is 0-dim");
  check_storage(kOp, "x", x);
  const auto check_operand = [&](const char* name, const at::Tensor& operand) {
    check_floating(kOp, name, operand);
    reference.check_same_device(name, operand);
    check_storage(kOp, name, operand);
  };
  const auto check_takes_x = [&](const char* name, const char* rows, const at::Tensor& matrix) {
    check_operand(name, matrix);
    LEANOPS_CHECK_VALUE(matrix.dim() == 2 && matrix.sym_size(1) == x.sym_size(-1), kOp, name, " must be [", rows, ", ",
                        x.sym_size(-1), "] for x of shape ", x.sym_sizes(), ", but got ", matrix.sym_sizes());
  };
  if (weight) {
    check_takes_x("weight", "out", *weight);
    LEANOPS_CHECK_TYPE(internals::autocast_dtype(*weight) == dtype(), kOp, "weight must be ",
                       dtype_name(x.scalar_type()), " like x, but got ", dtype_name(weight->scalar_type()));
  } else {
    check_operand("base", *base);
    const size_t leading = x.dim() - 1;
    LEANOPS_CHECK_VALUE(
        base->dim() == x.dim() && base->sym_sizes().slice(0, leading) == x.sym_sizes().slice(0, leading), kOp,
        "base must have the rows of x, which is ", x.sym_sizes(), ", but got ", base->sym_sizes());
  }
  if (bias) {
    check_operand("bias", *bias);
    ReferenceOperand(kOp, "weight", *weight).check_runs_along("bias", *bias, 0);
  }
  check_takes_x("down", "rank", down);
  check_operand("up", up);
  const c10::SymInt out = weight ? weight->sym_size(0) : base->sym_size(-1);
  LEANOPS_CHECK_VALUE(up.dim() == 2 && up.sym_size(0) == out && up.sym_size(1) == down.sym_size(0), kOp,
                      "up must be [out, rank], which is [", out, ", ", down.sym_size(0), "], but got ", up.sym_sizes());
  LEANOPS_CHECK_VALUE(std::isfinite(scale), kOp, "scale must be finite, but got ", scale);
}

Args::Result Args::run() const {
  return run_together(*this)[0];
}

Several<Args::Result> run_together(c10::ArrayRef<Args> adapters) {
  const at::ScalarType gemm_dtype = adapters[0].dtype();
  const internals::WithoutAutocast guard;
  gemm::Copier copier;
  Several<Args> cast;
  for (const Args& args : adapters) cast.push_back(downcast(args, gemm_dtype, copier));
  copier.run();
  Several<Args::Result> results;
  for (Outputs& outputs : run_downcast(cast)) {
    const Args &given = adapters[results.size()], &own = cast[results.size()];
    results.push_back({std::move(outputs.y), std::move(outputs.low), if_copied(own.x, given.x),
                       if_copied(own.weight, given.weight), std::move(outputs.adapters),
                       std::move(outputs.adapters_by_gemms)});
  }
  return results;
}

at::Tensor Args::definition() const {
  const at::ScalarType gemm_dtype = dtype();
  Args cast = *this;
  cast.x = x.to(gemm_dtype);
  if (bias) cast.bias = bias->to(gemm_dtype);
  const at::Tensor addend = base ? *base : base_gemm(cast).definition();
  const at::Tensor low = at::linear(dropped(cast.x, mask).contiguous(), as_factor(down, gemm_dtype));
  return added_to(addend, at::linear(scaled(low, scale), as_factor(up, gemm_dtype)));
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_random(library,
                "lora_linear(Tensor x, Tensor weight, Tensor? bias, Tensor down, Tensor up, float scale=1.0, "
                "float p=0.0, bool training=True, *, Tensor? key=None, Generator? generator=None, "
                "SymInt[]? global_size=None, SymInt[]? global_offset=None) -> Tensor",
                TORCH_FN(public_op));
}

}  // namespace leanops::ops::lora_linear

at::Tensor leanops::lora_linear(const at::Tensor& x, const at::Tensor& weight, const OptionalTensor& bias,
                                const at::Tensor& down, const at::Tensor& up, double scale, double p, bool training,
                                const LoraLinearOptions& options) {
  static const auto op = find_op<decltype(ops::lora_linear::public_op)>("leanops::lora_linear");
  return op.call(x, weight, if_defined(bias), down, up, scale, p, training, options.key(), options.generator(),
                 if_given(options.global_size()), if_given(options.global_offset()));
}
