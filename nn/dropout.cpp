#include <leanops/dropout.h>
#include <leanops/nn/dropout.h>

#include "nn/shared.h"

namespace leanops::nn {

DropoutImpl::DropoutImpl(DropoutOptions options) : options(std::move(options)) {
  DropoutImpl::reset();
}

void DropoutImpl::reset() {
  check_probability("nn.Dropout", options.p());
}

at::Tensor DropoutImpl::forward(const at::Tensor& x) {
  const auto op = options.inplace() ? dropout_ : dropout;
  return op(x, options.p(), is_training(),
            leanops::DropoutOptions().shared_dims(options.shared_dims()).generator(generator_for(options.portable())));
}

void DropoutImpl::pretty_print(std::ostream& stream) const {
  print_mask(stream << "leanops::nn::Dropout(", options);
  stream << ", inplace=" << text_of(options.inplace());
  if (!options.shared_dims().empty()) stream << ", shared_dims=" << at::IntArrayRef(options.shared_dims());
  stream << ")";
}

}  // namespace leanops::nn
