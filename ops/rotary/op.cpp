#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <leanops/rotary.h>

#include "ops/common/checks.h"
#include "ops/common/devices.h"
#include "ops/common/private_op.h"
#include "ops/common/rows.h"
#include "ops/cpu/levels.h"
#include "ops/rotary/args.h"

namespace leanops::ops::rotary {
namespace {

constexpr int64_t kHeadsDim = -3, kKernelRank = 4;

Args::Result public_op(const at::Tensor& query, const at::Tensor& key, const at::Tensor& cos, const at::Tensor& sin,
                       bool interleaved) {
  const Args args{query, key, cos, sin, interleaved, /*transposed=*/false};
  args.check();
  return call(args);
}

bool differ_only_in_heads(c10::SymIntArrayRef query, c10::SymIntArrayRef key) {
  if (query.size() != key.size()) return false;
  for (size_t dim = 0; dim < query.size(); ++dim) {
    if (dim + 3 != query.size() && query[dim] != key[dim]) return false;
  }
  return true;
}

bool cos_sin_fit(const Args& args) {
  const at::Tensor &query = args.query, &cos_or_sin = args.cos;
  if ((cos_or_sin.dim() != 2 && cos_or_sin.dim() != query.dim()) || cos_or_sin.sym_size(-2) != query.sym_size(-2))
    return false;
  if (cos_or_sin.dim() == 2) return true;
  for (int64_t dim = 0; dim < cos_or_sin.dim() + kHeadsDim; ++dim) {
    if (cos_or_sin.sym_size(dim) != 1 && cos_or_sin.sym_size(dim) != query.sym_size(dim)) return false;
  }
  // A DTensor's empty shard has no head to spare.
  const auto is_headless = [](const at::Tensor& tensor) { return tensor.sym_size(kHeadsDim) == 0; };
  return cos_or_sin.sym_size(kHeadsDim) == 1 ||
         (is_headless(cos_or_sin) && is_headless(query) && is_headless(args.key));
}

/// (a, b) becomes (-b, a), for each pair of channels.
at::Tensor rotate_half(const at::Tensor& x, bool interleaved) {
  if (!interleaved) {
    const c10::SymInt half = x.sym_size(-1) / 2;
    return at::cat({x.slice_symint(-1, half).neg(), x.slice_symint(-1, 0, half)}, -1);
  }
  const auto every_second = [&](int64_t start) { return x.slice(-1, start, std::nullopt, 2); };
  return at::stack({every_second(1).neg(), every_second(0)}, -1).reshape_symint(x.sym_sizes());
}

at::Tensor rotary_channels(const at::Tensor& x, const Args& args) {
  return x.slice_symint(-1, 0, args.cos.sym_size(-1)).to(compute_dtype(args.query, args.key, args.cos, args.sin));
}

at::Tensor apply_rope(const at::Tensor& whole, const Args& args) {
  const at::Tensor x = rotary_channels(whole, args), sin = args.sin.to(x.scalar_type());
  const at::Tensor across =
      args.transposed ? rotate_half(x.mul(sin), args.interleaved).neg() : rotate_half(x, args.interleaved).mul(sin);
  const at::Tensor y = x.mul(args.cos.to(x.scalar_type())).add(across).to(whole.scalar_type());
  return x.sym_size(-1) == whole.sym_size(-1) ? y : at::cat({y, whole.slice_symint(-1, x.sym_size(-1))}, -1);
}

at::Tensor cos_or_sin_as_rows(const at::Tensor& cos_or_sin, const at::Tensor& query) {
  if (cos_or_sin.dim() <= kKernelRank) return as_rows(cos_or_sin, kKernelRank);
  at::DimVector size(cos_or_sin.sizes());
  std::copy(query.sizes().begin(), query.sizes().end() + kHeadsDim, size.begin());
  return as_rows(cos_or_sin.expand(size), kKernelRank);
}

/// The output itself if a kernel can write it, or else a row-major stand-in.
at::Tensor writable(const at::Tensor& output) {
  const bool fits = output.is_contiguous() || (output.dim() <= kKernelRank && output.stride(-1) == 1);
  return fits ? output : at::empty(output.sizes(), output.options());
}

}  // namespace

void Args::check() const {
  const ReferenceOperand reference(kOp, "query", query);
  for (const auto& [name, tensor] : {std::pair{"key", &key}, {"cos", &cos}, {"sin", &sin}}) {
    check_floating(kOp, name, *tensor);
    reference.check_same_device(name, *tensor);
  }
  LEANOPS_CHECK_VALUE(query.dim() >= 2, kOp, "query must be [..., heads, L, E], but got ", query.sym_sizes());
  LEANOPS_CHECK_VALUE(differ_only_in_heads(query.sym_sizes(), key.sym_sizes()), kOp, "key must have query's shape ",
                      query.sym_sizes(), " but for its number of heads, but got ", key.sym_sizes());
  LEANOPS_CHECK_VALUE(cos_sin_fit(*this), kOp, "cos must be [L, R] or [..., 1, L, R] for a query of ",
                      query.sym_sizes(), ", but got ", cos.sym_sizes());
  LEANOPS_CHECK_VALUE(cos.sym_size(-1) % 2 == 0 && cos.sym_size(-1) <= query.sym_size(-1), kOp,
                      "cos must have an even number of channels, up to query's ", query.sym_size(-1), ", but got ",
                      cos.sym_size(-1));
  ReferenceOperand(kOp, "cos", cos).check_shaped_alike("sin", sin);
}

Args::Result Args::definition() const {
  return {apply_rope(query, *this), apply_rope(key, *this)};
}

std::pair<at::Tensor, at::Tensor> cos_sin_gradients(const Args& args, at::TensorList grads, GradDtype cos_dtype,
                                                    GradDtype sin_dtype) {
  check_with_storage(args);
  at::Tensor of_cos, of_sin;
  const auto add_to = [&](at::Tensor& sum, const at::Tensor& terms) {
    const at::Tensor part = terms.sum_to_size_symint(args.cos.sym_sizes());
    sum = sum.defined() ? sum.add(part) : part;
  };
  for (size_t side = 0; side < grads.size(); ++side) {
    if (!grads[side].defined()) continue;
    at::Tensor x = rotary_channels(side == 0 ? args.query : args.key, args), grad = rotary_channels(grads[side], args);
    if (args.transposed) std::swap(x, grad);
    if (cos_dtype) add_to(of_cos, grad.mul(x));
    if (sin_dtype) add_to(of_sin, grad.mul(rotate_half(x, args.interleaved)));
  }
  return {converted(of_cos, cos_dtype), converted(of_sin, sin_dtype)};
}

void run_on_rows(const Args& args, const Args::Result& out, void (*kernel)(const Args&, const Args::Result&)) {
  const auto& [query_out, key_out] = out;
  const at::Tensor query_rows = writable(query_out), key_rows = writable(key_out);
  const Args rows{as_rows(args.query, kKernelRank),
                  as_rows(args.key, kKernelRank),
                  cos_or_sin_as_rows(args.cos, args.query),
                  cos_or_sin_as_rows(args.sin, args.query),
                  args.interleaved,
                  args.transposed};
  kernel(rows, {with_rank_up_to(query_rows, kKernelRank), with_rank_up_to(key_rows, kKernelRank)});
  if (!query_rows.is_same(query_out)) query_out.copy_(query_rows);
  if (!key_rows.is_same(key_out)) key_out.copy_(key_rows);
}

void run_into(const Args& args, const Args::Result& out) {
  check_with_storage(args);
  if (args.is_empty()) return;
  if constexpr (kWithCuda) {
    if (args.query.is_cuda()) return on_cuda(args, out);
  }
  run_on_rows(args, out, cpu::run);
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_composite(library,
                   torch::schema("rotary(Tensor query, Tensor key, Tensor cos, Tensor sin, *, bool interleaved=False) "
                                 "-> (Tensor, Tensor)"),
                   TORCH_FN(public_op));
  define_private<Args>(library);
}

}  // namespace leanops::ops::rotary

std::tuple<at::Tensor, at::Tensor> leanops::rotary(const at::Tensor& query, const at::Tensor& key,
                                                   const at::Tensor& cos, const at::Tensor& sin,
                                                   const RotaryOptions& options) {
  static const auto op = find_op<decltype(ops::rotary::public_op)>("leanops::rotary");
  return op.call(query, key, cos, sin, options.interleaved());
}
