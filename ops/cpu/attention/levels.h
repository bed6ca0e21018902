#pragma once

#include "ops/attention/backend.h"

namespace leanops::cpu {
namespace DEFAULT {
const AttentionBackend& attention_backend();
}
namespace AVX2 {
const AttentionBackend& attention_backend();
}
namespace AVX512 {
const AttentionBackend& attention_backend();
}
}  // namespace leanops::cpu
