#include "ops/common/private_op.h"
#include "ops/linear/args.h"

namespace leanops::ops::linear {

ThenNormArgs::Result ThenNormArgs::run() const {
  Copies copies;
  bias_dropout_add_norm::WithCopyArgs args{norm, static_cast<int64_t>(product.dtype())};
  args.total.x = product.run(std::nullopt, copies);
  at::Tensor normed, total, statistics, copy;
  if (wants_copy && args.can_copy()) {
    std::tie(normed, total, statistics, copy) = call(args);
  } else {
    std::tie(normed, total, statistics) = call<bias_dropout_add_norm::Args>(args);
  }
  return {normed, total, copy, copies.x, copies.weight, statistics};
}

Normed apply(const ThenNormArgs& args) {
  if (all_are_direct(args)) {
    const auto [normed, total, copy, x, weight, statistics] = as_one_node(args);
    return {normed, total, copy.defined() ? copy : normed};
  }
  bias_dropout_add_norm::Args norm = args.norm;
  norm.total.x = args.product.definition(std::nullopt);
  const auto [normed, total, statistics] = call(norm);
  return {normed, total, normed};
}

}  // namespace leanops::ops::linear
