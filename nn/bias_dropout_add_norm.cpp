#include <leanops/bias_dropout_add_norm.h>
#include <leanops/nn/bias_dropout_add_norm.h>

#include "nn/shared.h"

namespace leanops::nn {

namespace {

leanops::BiasDropoutAddNormOptions op_options(const BiasDropoutAddNormOptions& options) {
  return leanops::BiasDropoutAddNormOptions()
      .norm(options.norm())
      .eps(options.eps())
      .out_dtype(options.out_dtype())
      .generator(generator_for(options.portable()));
}

}  // namespace

BiasDropoutAddNormImpl::BiasDropoutAddNormImpl(BiasDropoutAddNormOptions options) : options(std::move(options)) {
  BiasDropoutAddNormImpl::reset();
}

void BiasDropoutAddNormImpl::reset() {
  bias_dropout_add_norm(no_rows(), std::nullopt, std::nullopt, one_feature(), std::nullopt, options.p(),
                        /*training=*/false, op_options(options));
  const auto parameter = [this](const char* name) {
    return register_parameter(name, empty_vector("nn.BiasDropoutAddNorm", options));
  };
  if (options.bias()) bias = parameter("bias");
  norm_weight = parameter("norm_weight");
  if (options.norm() == "layer") norm_bias = parameter("norm_bias");
  reset_parameters();
}

void BiasDropoutAddNormImpl::reset_parameters() {
  fill_defined({bias, norm_bias}, 0);
  fill_defined({norm_weight}, 1);
}

std::tuple<at::Tensor, at::Tensor> BiasDropoutAddNormImpl::forward(const at::Tensor& x, const at::Tensor& residual) {
  return bias_dropout_add_norm(x, if_defined(bias), if_defined(residual), norm_weight, if_defined(norm_bias),
                               options.p(), is_training(), op_options(options));
}

void BiasDropoutAddNormImpl::pretty_print(std::ostream& stream) const {
  print_mask(stream << "leanops::nn::BiasDropoutAddNorm(" << options.features() << ", ", options);
  stream << ", norm=" << options.norm() << ", eps=" << options.eps() << ", bias=" << text_of(options.bias());
  if (const auto out_dtype = options.out_dtype()) stream << ", out_dtype=" << dtype_name(*out_dtype);
  stream << ")";
}

}  // namespace leanops::nn
