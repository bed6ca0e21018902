#include "autograd/bias_dropout_add.h"

namespace leanops::autograd {

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<BiasDropoutAdd::Args, BiasDropoutAdd::record>(library);
  differentiate<BiasDropoutAdd::Saved>(library);
}

}  // namespace leanops::autograd
