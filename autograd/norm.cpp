#include "autograd/norm.h"

namespace leanops::autograd {

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<LoneNorm::Args, LoneNorm::record>(library);
  differentiate<LoneNorm::Saved>(library);
}

}  // namespace leanops::autograd
