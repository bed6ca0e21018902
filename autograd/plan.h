#pragma once

#include "ops/plan/saving.h"
#include "ops/plan/tape.h"

namespace leanops::autograd {

/// Gives the segment's outputs one node.
void attach(const ops::plan::Segment& segment, ops::plan::Saving saving);

}  // namespace leanops::autograd
