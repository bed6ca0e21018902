#include "autograd/rotary.h"

namespace leanops::autograd {

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<Rotary::Args, Rotary::record>(library);
}

}  // namespace leanops::autograd
