#include "autograd/gated.h"

namespace leanops::autograd {

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<Gated::Args, Gated::record>(library);
  differentiate<Gated::Saved>(library);
  differentiate<ops::gated::HalvesBackwardArgs>(library);
}

}  // namespace leanops::autograd
