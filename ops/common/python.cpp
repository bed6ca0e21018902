#include "ops/common/python.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>

#include "ops/common/torch_internals.h"

namespace leanops::python {
namespace {

/// Goes straight to the kernel, so that no mode or subclass sees the call. Returns false if there is no Python.
bool ask(const char* name, c10::Stack& stack) {
  const auto op = c10::Dispatcher::singleton().findSchema({name, ""});
  if (op) op->redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  return op.has_value();
}

}  // namespace

bool is_distributed(const at::Tensor& tensor) {
  if (!internals::is_wrapper(tensor)) return false;
  c10::Stack stack{tensor};
  return ask("leanops_python::is_distributed", stack) && stack.back().toBool();
}

void start_cuda() {
  static std::atomic<bool> started = false;
  if (started) return;
  c10::Stack stack;
  started = ask("leanops_python::start_cuda", stack);
}

}  // namespace leanops::python
