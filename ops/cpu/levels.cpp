#include "ops/cpu/levels.h"

#include <ATen/Version.h>

namespace leanops::cpu {

Level best_level() {
  static const Level level = [] {
    const std::string name = at::get_cpu_capability();
    return name == "AVX512" ? Level::AVX512 : name == "AVX2" ? Level::AVX2 : Level::DEFAULT;
  }();
  return level;
}

}  // namespace leanops::cpu
