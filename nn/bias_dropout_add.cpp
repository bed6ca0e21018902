#include <leanops/bias_dropout_add.h>
#include <leanops/nn/bias_dropout_add.h>

#include "nn/shared.h"

namespace leanops::nn {

BiasDropoutAddImpl::BiasDropoutAddImpl(BiasDropoutAddOptions options) : options(std::move(options)) {
  BiasDropoutAddImpl::reset();
}

void BiasDropoutAddImpl::reset() {
  bias_dropout_add(no_rows(), std::nullopt, std::nullopt, options.p(), /*training=*/false,
                   leanops::BiasDropoutAddOptions().activation(options.activation()));
  if (options.bias()) bias = register_parameter("bias", empty_vector("nn.BiasDropoutAdd", options));
  reset_parameters();
}

void BiasDropoutAddImpl::reset_parameters() {
  fill_defined({bias}, 0);
}

at::Tensor BiasDropoutAddImpl::forward(const at::Tensor& x, const at::Tensor& residual) {
  return bias_dropout_add(
      x, if_defined(bias), if_defined(residual), options.p(), is_training(),
      leanops::BiasDropoutAddOptions().activation(options.activation()).generator(generator_for(options.portable())));
}

void BiasDropoutAddImpl::pretty_print(std::ostream& stream) const {
  print_mask(stream << "leanops::nn::BiasDropoutAdd(" << options.features() << ", ", options);
  stream << ", activation=" << options.activation() << ", bias=" << text_of(options.bias()) << ")";
}

}  // namespace leanops::nn
