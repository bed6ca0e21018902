#include "ops/cpu/levels.h"
#include "ops/gated/implement.h"

namespace leanops::ops::gated {

TORCH_LIBRARY_IMPL(leanops, CPU, library) {
  Kernels<cpu::run>::add_to(library);
}

}  // namespace leanops::ops::gated
