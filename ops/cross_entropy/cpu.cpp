#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/common/rows.h"
#include "ops/cpu/levels.h"
#include "ops/cross_entropy/args.h"

namespace leanops::ops::cross_entropy {
namespace {

void check_targets(const Args& rows) {
  const at::Tensor& target = rows.target;
  const int64_t classes = rows.logits.size(-1), ignore_index = rows.options.ignore_index;
  const int64_t length = size_at(target, -1), stride = stride_at(target, -1);
  for (int64_t outer = 0; outer < size_at(target, -2); ++outer) {
    const int64_t* line = target.const_data_ptr<int64_t>() + outer * stride_at(target, -2);
    for (int64_t inner = 0; inner < length; ++inner) {
      const int64_t index = line[inner * stride];
      LEANOPS_CHECK_VALUE((index >= 0 && index < classes) || index == ignore_index, Args::kOp,
                          "target must be a class from 0 to ", classes - 1, " or the ignore_index ", ignore_index,
                          ", but got ", index);
    }
  }
}

}  // namespace

void forward_on_cpu(const Args& args, const Outputs& out) {
  const Args rows = args.as_rows();
  check_targets(rows);
  cpu::run(rows, out);
}

void backward_on_cpu(const BackwardArgs& args, const at::Tensor& grad_logits) {
  const BackwardArgs rows = args.as_rows();
  check_targets(rows.forward);
  cpu::run(rows, grad_logits);
}

TORCH_LIBRARY_IMPL(leanops, CPU, library) {
  implement<Args, forward_on_cpu>(library);
  implement<BackwardArgs, backward_on_cpu>(library);
}

}  // namespace leanops::ops::cross_entropy
