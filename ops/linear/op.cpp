#include <leanops/linear.h>

#include "autograd/linear.h"
#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/common/torch_internals.h"
#include "ops/gemm/operands.h"
#include "ops/linear/args.h"

namespace leanops::ops::linear {
namespace {

using gemm::Copies;
using gemm::stacked;

/// A bias for each weight, with zeros for those that have none, or no bias if none has.
Tensors all_biases(const Args& args) {
  const auto given = std::find_if(args.biases.begin(), args.biases.end(), [](const auto& b) { return b.defined(); });
  if (given == args.biases.end()) return {};
  Tensors parts = args.biases;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!parts[i].defined()) parts[i] = given->new_zeros_symint({args.gemm.weights[i].sym_size(0)});
  }
  return parts;
}

/// Unless it is given a dtype, it rounds nothing.
OptionalTensor joined(const Tensors& biases, std::optional<at::ScalarType> dtype = std::nullopt) {
  if (biases.empty()) return std::nullopt;
  at::ScalarType exact = biases[0].scalar_type();
  for (const at::Tensor& bias : biases) exact = c10::promoteTypes(exact, bias.scalar_type());
  return stacked(biases, dtype.value_or(exact));
}

/// Whether there is a stage after the bias.
bool has_epilogue(const Args& args) {
  return args.activation != Activation::kNone || args.mask.drops() || args.residual;
}

at::Tensor finished(const Args& args, const at::Tensor& gemm_output, const OptionalTensor& bias, bool has_row_padding) {
  if (!bias && !has_epilogue(args) && !has_row_padding) return gemm_output;
  return call(
      bias_dropout_add::Args{gemm_output, bias, args.residual, args.mask, static_cast<int64_t>(args.activation)});
}

at::Tensor public_op(const at::Tensor& x, const at::Tensor& weight, const OptionalTensor& bias,
                     const OptionalTensor& residual, double p, bool training, std::string_view activation,
                     const OptionalTensor& key, const std::optional<at::Generator>& generator,
                     at::OptionalSymIntArrayRef global_size, at::OptionalSymIntArrayRef global_offset) {
  const Activation chosen = checked_activation(kOp, activation);
  Args args{{x, {weight}}, {or_undefined(bias)}, residual, chosen, {}};
  args.check();
  args.mask = mask_for(kOp, x, args.gemm.shape(), p, training, key, generator, {{}, global_size, global_offset});
  return all_are_direct(args) ? autograd::Linear::record_if_needed(args)[0] : args.definition();
}

int64_t largest_joined_weight() {
  return gemm::kLargestJoined;
}

}  // namespace

void Args::check() const {
  gemm.check();
  const ReferenceOperand reference(kOp, "x", gemm.x);
  LEANOPS_CHECK_VALUE(biases.size() == gemm.weights.size(), kOp, "biases needs an entry for each of the ",
                      gemm.weights.size(), " weights, but got ", biases.size());
  for (size_t i = 0; i < biases.size(); ++i) {
    if (!biases[i].defined()) continue;
    check_supported(kOp, "bias", biases[i]);
    reference.check_same_device("bias", biases[i]);
    ReferenceOperand(kOp, "weight", gemm.weights[i]).check_runs_along("bias", biases[i], 0);
    check_storage(kOp, "bias", biases[i]);
  }
  if (!residual) return;
  check_floating(kOp, "residual", *residual);
  reference.check_same_device("residual", *residual);
  const at::SymDimVector shape = gemm.shape();
  LEANOPS_CHECK_VALUE(residual->sym_sizes() == c10::SymIntArrayRef(shape), kOp, "residual is ", residual->sym_sizes(),
                      ", but the matmul's output is ", c10::SymIntArrayRef(shape));
  check_storage(kOp, "residual", *residual);
}

// The epilogue adds a bias for nothing, and in float32. But an activation's backward then needs the bias, and a GEMM's
// output that was rounded first could land on the wrong side of ReLU's corner.
bool Args::gemm_adds_bias() const {
  const auto fits = [dtype = gemm.dtype()](const at::Tensor& bias) {
    return !bias.defined() || internals::autocast_dtype(bias) == dtype;
  };
  const bool needs_sum = is_relu() || (activation != Activation::kNone && !may_save_bias);
  return (needs_sum || !has_epilogue(*this)) && std::all_of(biases.begin(), biases.end(), fits);
}

Args::Result Args::run() const {
  Copies copies;
  Tensors inside = all_biases(*this), after;
  if (!gemm_adds_bias()) std::swap(inside, after);
  const at::Tensor z = gemm.run(inside, copies);
  const bool keeps_gemm_output = activation != Activation::kNone && !keeps_output();
  return {finished(*this, z, joined(after), /*has_row_padding=*/!z.is_contiguous()),
          keeps_gemm_output ? z : at::Tensor(), std::move(copies.x), std::move(copies.weight)};
}

at::Tensor Args::definition() const {
  Tensors inside = all_biases(*this), after;
  if (!gemm_adds_bias()) std::swap(inside, after);
  return finished(*this, gemm.definition(joined(inside, gemm.dtype())), joined(after), /*has_row_padding=*/false);
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_random(library,
                "linear(Tensor x, Tensor weight, Tensor? bias=None, Tensor? residual=None, float p=0.0, "
                "bool training=True, *, str activation=\"none\", Tensor? key=None, Generator? generator=None, "
                "SymInt[]? global_size=None, SymInt[]? global_offset=None) -> Tensor",
                TORCH_FN(public_op));
  define_query(library, "_largest_joined_weight() -> int", TORCH_FN(largest_joined_weight));
}

}  // namespace leanops::ops::linear

at::Tensor leanops::linear(const at::Tensor& x, const at::Tensor& weight, const OptionalTensor& bias,
                           const OptionalTensor& residual, double p, bool training, const LinearOptions& options) {
  static const auto op = find_op<decltype(ops::linear::public_op)>("leanops::linear");
  return op.call(x, weight, if_defined(bias), if_defined(residual), p, training, options.activation(), options.key(),
                 options.generator(), if_given(options.global_size()), if_given(options.global_offset()));
}
