#include "ops/common/private_op.h"
#include "ops/value/args.h"

namespace leanops::ops::value {
namespace {

void on_cpu(const Args& args, const at::Tensor& y) {
  y.copy_(args.repeated());
}

}  // namespace

TORCH_LIBRARY_IMPL(leanops, CPU, library) {
  implement<Args, on_cpu>(library);
}

}  // namespace leanops::ops::value
