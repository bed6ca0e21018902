#include <ATen/Version.h>

#include "ops/cpu/attention/levels.h"
#include "ops/cpu/levels.h"

namespace leanops::cpu {
namespace {

struct Level {
  const Backend& backend;
  const AttentionBackend& attention;
};

/// Follows torch's choice, and so ATEN_CPU_CAPABILITY.
Level best_level() {
#ifdef __x86_64__
  const std::string level = at::get_cpu_capability();
  if (level == "AVX512") return {AVX512::backend(), AVX512::attention_backend()};
  if (level == "AVX2") return {AVX2::backend(), AVX2::attention_backend()};
#endif
  return {DEFAULT::backend(), DEFAULT::attention_backend()};
}

const BackendRegistration registration(at::kCPU, best_level().backend);
const CpuAttentionRegistration attention_registration(best_level().attention);

}  // namespace
}  // namespace leanops::cpu
