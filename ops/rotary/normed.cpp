#include "ops/rotary/normed.h"

#include <c10/util/llvmMathExtras.h>

#include "ops/common/checks.h"
#include "ops/common/devices.h"
#include "ops/common/private_op.h"

namespace leanops::ops::rotary {
namespace {

/// A head must fill a power of two of a warp's lanes.
bool supports_head_width(int64_t width) {
  constexpr int64_t kLeast = 16, kMost = 512;
  return width >= kLeast && width <= kMost && c10::llvm::isPowerOf2_64(width);
}

/// A dispatch mode must see the ops. It has no say in the step, since a checkpoint must save the same under any mode.
[[maybe_unused]] bool runs_normed_kernel(const NormedArgs& args) {
  return !internals::is_watched() && args.has_kernel();
}

/// Allocates dense heads, in the order of `heads` if that has unbroken rows.
[[maybe_unused]] at::Tensor empty_heads(const at::Tensor& heads) {
  at::Tensor like = at::empty_like(heads);
  return like.stride(-1) == 1 ? like : at::empty(heads.sizes(), heads.options());
}

}  // namespace

norm::Args norm_of(const at::Tensor& heads, const OptionalTensor& weight, const HeadNorms& norms) {
  return {
      heads, weight, {}, /*centred=*/false, norms.eps, norms.weight_offset, static_cast<int64_t>(heads.scalar_type())};
}

bool NormedArgs::has_kernel() const {
  const auto is_unfit = [](const at::Tensor& t) { return !is_kernel_readable(t) || is_double(t) || t.numel() == 0; };
  if (!query.is_cuda() || any_tensor(*this, is_unfit)) return false;
  const int64_t width = query.size(-1);
  return query.dim() == 4 && key.scalar_type() == query.scalar_type() && cos.size(-1) == width &&
         supports_head_width(width);
}

void NormedArgs::check() const {
  Args::check();
  norm_of(query, norms.query_weight, norms).check();
  norm_of(key, norms.key_weight, norms).check();
  for_each_tensor(*this, [](const at::Tensor& tensor, size_t position) {
    constexpr std::string_view kNames[] = {"query", "key", "cos", "sin", "query_weight", "key_weight"};
    check_storage(kOp, kNames[position], tensor);
  });
}

Args::Result NormedArgs::definition() const {
  const at::Tensor normed_query = std::get<0>(call(norm_of(query, norms.query_weight, norms)));
  const at::Tensor normed_key = std::get<0>(call(norm_of(key, norms.key_weight, norms)));
  return call(Args{normed_query, normed_key, cos, sin, interleaved, /*transposed=*/false});
}

Args::Result NormedArgs::run() const {
  if constexpr (kWithCuda) {
    if (runs_normed_kernel(*this)) {
      const NormedResults out{empty_heads(query), empty_heads(key), {}, {}};
      normed_on_cuda(*this, {}, out);
      return {out.query, out.key};
    }
  }
  return definition();
}

NormedResults NormedArgs::gradients(const Result& grads, GradDtype query_weight_dtype, GradDtype key_weight_dtype,
                                    const Result& into) const {
  check();
  const auto& [grad_query, grad_key] = grads;
  if constexpr (kWithCuda) {
    const auto fits = [](const at::Tensor& grad, const at::Tensor& x) {
      return grad.defined() && is_kernel_readable(grad) && grad.sizes() == x.sizes() &&
             grad.scalar_type() == x.scalar_type();
    };
    if (!c10::GradMode::is_enabled() && runs_normed_kernel(*this) && fits(grad_query, query) && fits(grad_key, key)) {
      const auto& [query_target, key_target] = into;
      NormedResults out{query_target.defined() ? query_target : empty_heads(query),
                        key_target.defined() ? key_target : empty_heads(key),
                        {},
                        {}};
      if (query_weight_dtype || key_weight_dtype) {
        out.query_weight = sums_along(query, -1, query_weight_dtype.value_or(at::kFloat));
        out.key_weight = sums_along(key, -1, key_weight_dtype.value_or(at::kFloat));
      }
      normed_on_cuda(*this, grads, out);
      return out;
    }
  }
  const auto [query_back, key_back] =
      call(Args{grad_query.defined() ? grad_query : grad_key, grad_key.defined() ? grad_key : grad_query, cos, sin,
                interleaved, /*transposed=*/true});
  const auto through_norm = [&](const at::Tensor& grad, const at::Tensor& x, const OptionalTensor& weight,
                                GradDtype weight_dtype) {
    const at::Tensor rstd_mean = std::get<1>(call(norm_of(x.detach(), weight->detach(), norms)));
    const norm::BackwardArgs back{grad,         x, rstd_mean, weight, norms.eps, norms.weight_offset, x.scalar_type(),
                                  weight_dtype, {}};
    const std::vector<at::Tensor> both = with_undefined_grads(call(back), {x.scalar_type(), weight_dtype});
    return std::pair{both[0], both[1]};
  };
  NormedResults out;
  if (grad_query.defined()) {
    std::tie(out.query, out.query_weight) = through_norm(query_back, query, norms.query_weight, query_weight_dtype);
  }
  if (grad_key.defined())
    std::tie(out.key, out.key_weight) = through_norm(key_back, key, norms.key_weight, key_weight_dtype);
  return out;
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_query(library, "_normed_rotary_supports(int width) -> bool", TORCH_FN(supports_head_width));
}

}  // namespace leanops::ops::rotary
