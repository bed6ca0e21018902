// Every module shares this file, because each file that includes torch/nn takes half a minute to compile.

#include <ATen/CPUGeneratorImpl.h>
#include <leanops/leanops.h>

#include <initializer_list>
#include <ostream>

#include "ops/checks.h"
#include "ops/optional.h"
#include "ops/value_json.h"

namespace leanops::nn {
namespace {

/// A module tries its op on this when it is built: the op checks the options, and computes and draws nothing.
at::Tensor no_rows() {
  return at::empty({0, 1}, at::kFloat);
}

at::Tensor one_feature() {
  return at::ones({1}, at::kFloat);
}

template <class Options>
at::Tensor empty_vector(const char* module, const Options& options) {
  LEANOPS_CHECK_VALUE(options.features() >= 0, module, "features must be at least 0, but got ", options.features());
  const at::ScalarType dtype = options.dtype().value_or(at::get_default_dtype_as_scalartype());
  check_floating(module, "dtype", dtype);
  return at::empty({options.features()}, at::TensorOptions(dtype).device(options.device()));
}

void fill_defined(std::initializer_list<at::Tensor> parameters, double number) {
  const at::NoGradGuard no_grad;
  for (const at::Tensor& parameter : parameters) {
    if (parameter.defined()) parameter.fill_(number);
  }
}

std::optional<at::Generator> generator_for(bool portable) {
  return portable ? std::optional(at::detail::getDefaultCPUGenerator()) : std::nullopt;
}

const char* text_of(bool flag) {
  return flag ? "true" : "false";
}

template <class Options>
void print_mask(std::ostream& stream, const Options& options) {
  stream << "p=" << options.p() << (options.portable() ? ", portable=true" : "");
}

}  // namespace

// Dropout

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

// CudnnDropout

CudnnDropoutImpl::CudnnDropoutImpl(CudnnDropoutOptions options) : options(options) {
  CudnnDropoutImpl::reset();
}

void CudnnDropoutImpl::reset() {
  check_probability("nn.CudnnDropout", options.p());
  // clone() calls this on a copy that still shares the original's state.
  if (const auto original = state) {
    state = c10::make_intrusive<CudnnDropoutState>(original->initial_seed());
    state->set_state(original->get_state());
  } else if (const auto seed = options.seed()) {
    state = c10::make_intrusive<CudnnDropoutState>(*seed);
  }
}

at::Tensor CudnnDropoutImpl::forward(const at::Tensor& x) {
  return cudnn_dropout(x, options.p(), is_training(), leanops::CudnnDropoutOptions().state(state));
}

// The state is no registered buffer, because to(dtype) would convert its bytes. Its saved form has its own version.
void CudnnDropoutImpl::save(torch::serialize::OutputArchive& archive) const {
  if (state) archive.write("state", state->get_state(), /*is_buffer=*/true);
}

void CudnnDropoutImpl::load(torch::serialize::InputArchive& archive) {
  at::Tensor saved;
  const bool has_state = archive.try_read("state", saved, /*is_buffer=*/true);
  LEANOPS_CHECK_VALUE(has_state == state.defined(), "nn.CudnnDropout", "the archive was saved ",
                      has_state ? "with" : "without", " a seed, but this module has ", has_state ? "none" : "one");
  if (has_state) state->set_state(saved.cpu());  // torch::load may have been told to put every tensor on a GPU.
}

void CudnnDropoutImpl::pretty_print(std::ostream& stream) const {
  stream << "leanops::nn::CudnnDropout(p=" << options.p();
  if (state) stream << ", seed=" << state->initial_seed();
  stream << ")";
}

// Bias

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

// Value

ValueImpl::ValueImpl(ValueOptions given) : options(std::move(given)) {
  const at::Tensor data = options.data();
  LEANOPS_CHECK_VALUE(data.defined(), "nn.Value", "data must be a tensor, but got an undefined one");
  const at::ScalarType dtype = options.dtype().value_or(data.scalar_type());
  check_floating("nn.Value", options.dtype() ? "dtype" : "data", dtype);
  options.device(options.device().value_or(data.device()))
      .data(data.detach().to(at::kCPU, dtype, /*non_blocking=*/false, /*copy=*/true));
  ValueImpl::reset();
}

void ValueImpl::reset() {
  // clone() calls this on a copy that still shares the original's parameter.
  const bool trains = value.defined() ? value.requires_grad() : !options.frozen();
  const at::Tensor& data = options.data();
  value = register_parameter("value", at::empty(data.sizes(), data.options().device(options.device())), trains);
  reset_parameters();
}

void ValueImpl::reset_parameters() {
  const at::NoGradGuard no_grad;
  value.copy_(options.data());
}

at::Tensor ValueImpl::forward(at::IntArrayRef batch_shape) {
  return leanops::value(value, batch_shape);
}

void ValueImpl::freeze() {
  value.set_requires_grad(false);
  value.mutable_grad().reset();  // An optimizer steps every parameter that has a gradient.
}

void ValueImpl::unfreeze() {
  value.set_requires_grad(true);
}

std::string ValueImpl::to_json() const {
  return value_to_json(value.detach(), !value.requires_grad());
}

Value Value::from_json(const std::string& text) {
  auto [data, frozen] = value_from_json(text);
  return Value(ValueOptions(std::move(data)).frozen(frozen));
}

void ValueImpl::pretty_print(std::ostream& stream) const {
  stream << "leanops::nn::Value(shape=" << value.sizes() << ", frozen=" << text_of(!value.requires_grad()) << ")";
}

std::vector<torch::nn::AnyValue> ValueImpl::_forward_populate_default_args(
    std::vector<torch::nn::AnyValue>&& arguments) {
  if (arguments.empty()) arguments.emplace_back(at::IntArrayRef());
  return std::move(arguments);
}

// BiasDropoutAdd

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

// BiasDropoutAddNorm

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

// ScaledDotProductAttention

ScaledDotProductAttentionImpl::ScaledDotProductAttentionImpl(ScaledDotProductAttentionOptions options)
    : options(options) {
  ScaledDotProductAttentionImpl::reset();
}

void ScaledDotProductAttentionImpl::reset() {
  check_probability("nn.ScaledDotProductAttention", options.p());
}

at::Tensor ScaledDotProductAttentionImpl::forward(const at::Tensor& query, const at::Tensor& key,
                                                  const at::Tensor& value, const at::Tensor& attn_mask, bool is_causal,
                                                  std::optional<double> scale, bool enable_gqa) {
  return leanops::scaled_dot_product_attention(query, key, value, attn_mask, is_training() ? options.p() : 0, is_causal,
                                               leanops::ScaledDotProductAttentionOptions()
                                                   .scale(scale)
                                                   .enable_gqa(enable_gqa)
                                                   .generator(generator_for(options.portable())));
}

void ScaledDotProductAttentionImpl::pretty_print(std::ostream& stream) const {
  print_mask(stream << "leanops::nn::ScaledDotProductAttention(", options);
  stream << ")";
}

}  // namespace leanops::nn
