#include <leanops/bias_add.h>
#include <leanops/nn/bias.h>

#include "nn/shared.h"

namespace leanops::nn {

BiasImpl::BiasImpl(BiasOptions options) : options(std::move(options)) {
  BiasImpl::reset();
}

void BiasImpl::reset() {
  bias_add(no_rows(), one_feature(), -1, BiasAddOptions().backend(options.backend()));
  bias = register_parameter("bias", empty_vector("nn.Bias", options));
  reset_parameters();
}

void BiasImpl::reset_parameters() {
  fill_defined({bias}, 0);
}

at::Tensor BiasImpl::forward(const at::Tensor& x) {
  return bias_add(x, bias, options.dim(), BiasAddOptions().backend(options.backend()));
}

void BiasImpl::pretty_print(std::ostream& stream) const {
  stream << "leanops::nn::Bias(" << options.features() << ", dim=" << options.dim() << ", backend=" << options.backend()
         << ")";
}

}  // namespace leanops::nn
