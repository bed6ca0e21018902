#pragma once

#include "ops/backend.h"

// One namespace for each instruction set, named as at::vec names them.
namespace leanops::cpu {
namespace DEFAULT {
const Backend& backend();
}
namespace AVX2 {
const Backend& backend();
}
namespace AVX512 {
const Backend& backend();
}
}  // namespace leanops::cpu
