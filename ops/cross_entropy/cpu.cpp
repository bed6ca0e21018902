#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/common/rows.h"
#include "ops/cpu/levels.h"
#include "ops/cross_entropy/args.h"

namespace leanops::ops::cross_entropy {

void check_classes(const char* op, const at::Tensor& any_target, int64_t classes, int64_t ignore_index) {
  const at::Tensor target = with_rank_up_to(any_target, 2);
  const int64_t length = size_at(target, -1), stride = stride_at(target, -1);
  for (int64_t outer = 0; outer < size_at(target, -2); ++outer) {
    const int64_t* line = target.const_data_ptr<int64_t>() + outer * stride_at(target, -2);
    for (int64_t inner = 0; inner < length; ++inner) {
      const int64_t index = line[inner * stride];
      LEANOPS_CHECK_VALUE((index >= 0 && index < classes) || index == ignore_index, op,
                          "target must be a class from 0 to ", classes - 1, " or the ignore_index ", ignore_index,
                          ", but got ", index);
    }
  }
}

void forward_on_cpu(const Args& args, const Outputs& out) {
  const Args rows = args.as_rows();
  check_classes(Args::kOp, rows.target, rows.logits.size(-1), args.options.ignore_index);
  cpu::run(rows, out);
}

void backward_on_cpu(const BackwardArgs& args, const at::Tensor& grad_logits) {
  const BackwardArgs rows = args.as_rows();
  check_classes(Args::kOp, rows.forward.target, grad_logits.size(-1), args.forward.options.ignore_index);
  cpu::run(rows, grad_logits);
}

TORCH_LIBRARY_IMPL(leanops, CPU, library) {
  implement<Args, forward_on_cpu>(library);
  implement<BackwardArgs, backward_on_cpu>(library);
}

}  // namespace leanops::ops::cross_entropy
