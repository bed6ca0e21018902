#include <ATen/ops/empty.h>
#include <leanops/dropout_mask.h>

#include "ops/common/checks.h"
#include "ops/common/keys.h"
#include "ops/common/private_op.h"
#include "ops/common/torch_internals.h"
#include "ops/dropout_mask/args.h"

namespace leanops::ops::dropout_mask {

void Args::check() const {
  for (const c10::SymInt& length : size) {
    LEANOPS_CHECK_VALUE(length >= 0, kOp, "size must not be negative, but got ", c10::SymIntArrayRef(size));
  }
  check_probability(kOp, p);
  check_key(kOp, key, /*any_number=*/true);
  check_index_map(kOp, size, index_map);
  check_mask_rows(kOp, size, key.device(), rows);
}

at::Tensor Args::allocate() const {
  std::vector<c10::SymInt> shape(key.sym_sizes().begin(), key.sym_sizes().end() - 1);
  shape.insert(shape.end(), size.begin(), size.end());
  return at::empty_symint(shape, key.options().dtype(at::kBool));
}

// ATen has no Philox to call, so another device gets its mask by way of the CPU.
at::Tensor Args::definition() const {
  return call(Args{key.cpu(), size, p, index_map, rows ? OptionalTensor(rows->cpu()) : rows}).to(key.device());
}

namespace {

at::Tensor public_op(c10::SymIntArrayRef size, double p, const at::Tensor& key, at::IntArrayRef shared_dims,
                     at::OptionalSymIntArrayRef global_size, at::OptionalSymIntArrayRef global_offset) {
  Args args{key, size.vec(), p, {}};
  args.check();
  check_key(Args::kOp, key);
  args.index_map = index_map_of(Args::kOp, size, {shared_dims, global_size, global_offset});
  if (size.empty() && internals::is_fx_tracing()) return call(Args{key, {1}, p, {1, 0}}).squeeze(0);
  return call(args);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_composite(library,
                   torch::schema("dropout_mask(SymInt[] size, float p, Tensor key, *, int[] shared_dims=[], "
                                 "SymInt[]? global_size=None, SymInt[]? global_offset=None) -> Tensor"),
                   TORCH_FN(public_op));
  define_private<Args>(library);
}

}  // namespace leanops::ops::dropout_mask

at::Tensor leanops::dropout_mask(at::IntArrayRef size, double p, const at::Tensor& key,
                                 const DropoutMaskOptions& options) {
  static const auto op = find_op<decltype(ops::dropout_mask::public_op)>("leanops::dropout_mask");
  return op.call(c10::fromIntArrayRefSlow(size), p, key, options.shared_dims(), if_given(options.global_size()),
                 if_given(options.global_offset()));
}
