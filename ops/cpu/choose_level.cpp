#include <ATen/Version.h>

#include "ops/cpu/levels.h"

namespace leanops::cpu {
namespace {

/// Follows torch's choice, and so ATEN_CPU_CAPABILITY.
const Backend& best_backend() {
#ifdef __x86_64__
  const std::string level = at::get_cpu_capability();
  if (level == "AVX512") return AVX512::backend();
  if (level == "AVX2") return AVX2::backend();
#endif
  return DEFAULT::backend();
}

const BackendRegistration registration(at::kCPU, best_backend());

}  // namespace
}  // namespace leanops::cpu
