#include "ops/attention/backend.h"

namespace leanops {
namespace {

const AttentionBackend* cpu_backend = nullptr;

}  // namespace

CpuAttentionRegistration::CpuAttentionRegistration(const AttentionBackend& backend) {
  cpu_backend = &backend;
}

const AttentionBackend* backend_for(const Attention& attention) {
  if (attention.query.is_meta()) return nullptr;
  const bool empty = attention.query.numel() == 0 || attention.value.numel() == 0;
  return attention.query.is_cpu() && !empty ? cpu_backend : &blockwise_attention();
}

}  // namespace leanops
