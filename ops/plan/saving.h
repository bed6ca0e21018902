#pragma once

#include <cstdint>

namespace leanops::ops::plan {

/// How a node hands over what backward needs. A non-reentrant checkpoint runs three Python hooks for each saved tensor,
/// which takes longer than a small layer's kernels. So there, one tensor stands for them all.
enum class Saving : uint8_t {
  kEach,
  kNothing,    // a checkpoint's first pass
  kAsOne,      // its recomputation
  kAsOneLast,  // likewise, where the next saved tensor ends it: the plan's results will not be read
};

}  // namespace leanops::ops::plan
