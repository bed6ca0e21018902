// The transformer layers, against LibTorch's own.

#include <ATen/autocast_mode.h>
#include <leanops/dropout.h>
#include <leanops/nn/transformer_layers.h>
#include <leanops/scaled_dot_product_attention.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/transformercoder.h>
#include <torch/serialize.h>

#include <functional>
#include <limits>
#include <sstream>

#include "tests/cpp/support.h"

namespace leanops::test {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using torch::nn::Module;

constexpr int64_t kWidth = 24, kHeads = 3, kHidden = 40, kBatch = 4, kLength = 7, kMemoryLength = 5;
constexpr double kP = 0.25;
constexpr double kHide = -std::numeric_limits<double>::infinity();

// torch's containers would run torch's `forward` on anything that passed for their layers.
static_assert(!std::is_convertible_v<nn::TransformerEncoderLayerImpl*, torch::nn::TransformerEncoderLayerImpl*>);
static_assert(!std::is_convertible_v<nn::TransformerDecoderLayerImpl*, torch::nn::TransformerDecoderLayerImpl*>);
static_assert(!std::is_constructible_v<torch::nn::TransformerEncoderOptions, nn::TransformerEncoderLayer, int64_t>);
static_assert(!std::is_constructible_v<torch::nn::TransformerDecoderOptions, nn::TransformerDecoderLayer, int64_t>);

/// An encoder reads only the first of each pair.
struct Inputs {
  Tensor x, memory;
  Tensor mask, memory_mask;
  Tensor padding, memory_padding;
};

struct Encoder {
  using Ours = nn::TransformerEncoderLayer;
  using Stock = torch::nn::TransformerEncoderLayer;
  using Options = torch::nn::TransformerEncoderLayerOptions;
  static constexpr bool kHasMemory = false;
  static constexpr const char *kName = "TransformerEncoderLayer", *kInput = "src";

  template <class Layer>
  static Tensor call(Layer& layer, const Inputs& in) {
    return layer->forward(in.x, in.mask, in.padding);
  }

  static Tensor skip(Ours& layer, const Inputs& in) {
    return layer->skip_padding(in.x, nn::Padding(in.padding), in.mask);
  }
};

struct Decoder {
  using Ours = nn::TransformerDecoderLayer;
  using Stock = torch::nn::TransformerDecoderLayer;
  using Options = torch::nn::TransformerDecoderLayerOptions;
  static constexpr bool kHasMemory = true;
  static constexpr const char *kName = "TransformerDecoderLayer", *kInput = "tgt";

  template <class Layer>
  static Tensor call(Layer& layer, const Inputs& in) {
    return layer->forward(in.x, in.memory, in.mask, in.memory_mask, in.padding, in.memory_padding);
  }

  static Tensor skip(Ours& layer, const Inputs& in) {
    return layer->skip_padding(in.x, in.memory, nn::Padding(in.padding), nn::Padding(in.memory_padding), in.mask,
                               in.memory_mask);
  }
};

Inputs unmasked(at::Device device = at::kCPU, at::ScalarType dtype = at::kDouble) {
  Inputs in;
  in.x = at::randn({kLength, kBatch, kWidth}).to(device, dtype).requires_grad_();
  in.memory = at::randn({kMemoryLength, kBatch, kWidth}).to(device, dtype).requires_grad_();
  return in;
}

/// Random numbers up to the diagonal, and nothing to see after it.
Tensor causal_bias(int64_t keys, const Tensor& like) {
  return at::randn({kLength, keys}).add(at::full({kLength, keys}, kHide).triu(1)).to(like.options());
}

/// Each row is one shorter than the one before.
Tensor padding_of(int64_t keys, at::Device device) {
  return (at::arange(keys) >= keys - at::arange(kBatch).unsqueeze(1)).to(device);
}

Inputs with_biases(Inputs in) {
  in.mask = causal_bias(kLength, in.x);
  in.memory_mask = causal_bias(kMemoryLength, in.x);
  return in;
}

Inputs with_padding(Inputs in) {
  in.padding = padding_of(kLength, in.x.device());
  in.memory_padding = padding_of(kMemoryLength, in.x.device());
  return in;
}

/// Biases start at zero and norms' weights at one, which would hide a mix-up.
void randomise(Module& module) {
  const at::NoGradGuard no_grad;
  for (const Tensor& parameter : module.parameters()) parameter.normal_(0, parameter.dim() == 1 ? 1 : 0.2);
}

void copy_parameters(const Module& source, Module& target) {
  const at::NoGradGuard no_grad;
  const auto parameters = source.named_parameters();
  for (const auto& parameter : target.named_parameters()) parameter->copy_(parameters[parameter.key()]);
}

void expect_same_parameters(const Module& a, const Module& b) {
  const auto expected = b.named_parameters();
  ASSERT_EQ(a.named_parameters().keys(), expected.keys());
  for (const auto& parameter : a.named_parameters()) {
    EXPECT_TRUE(same(*parameter, expected[parameter.key()])) << parameter.key();
  }
}

double relative_error(const Tensor& actual, const Tensor& expected) {
  return ((actual.cpu() - expected.cpu()).norm() / expected.cpu().norm().clamp_min(1e-3)).item<double>();
}

using Results = torch::OrderedDict<std::string, Tensor>;

void expect_close(const Results& actual, const Results& expected, double tolerance = 1e-11) {
  ASSERT_EQ(actual.keys(), expected.keys());
  for (const auto& result : actual) {
    ASSERT_EQ(result->sizes(), expected[result.key()].sizes()) << result.key();
    EXPECT_LT(relative_error(*result, expected[result.key()]), tolerance) << result.key();
  }
}

std::vector<std::shared_ptr<torch::nn::DropoutImpl>> dropouts_of(const Module& layer) {
  std::vector<std::shared_ptr<torch::nn::DropoutImpl>> dropouts;
  for (const auto& child : layer.children()) {
    if (auto dropout = std::dynamic_pointer_cast<torch::nn::DropoutImpl>(child)) dropouts.push_back(dropout);
  }
  return dropouts;
}

/// A layer step by step, in torch's ops but for the two that drop.
struct Steps {
  static Tensor attend(torch::nn::MultiheadAttention& module, const Tensor& x, const Tensor& source) {
    const auto heads = [&](const Tensor& input, int64_t part) {
      return at::linear(input, module->in_proj_weight.chunk(3)[part], module->in_proj_bias.chunk(3)[part])
          .unflatten(2, {kHeads, -1})
          .permute({1, 2, 0, 3});
    };
    const Tensor attended = leanops::scaled_dot_product_attention(heads(x, 0), heads(source, 1), heads(source, 2),
                                                                  std::nullopt, module->options.dropout());
    return module->out_proj(attended.permute({2, 0, 1, 3}).flatten(2));
  }

  static Tensor drop(const torch::nn::Dropout& module, const Tensor& x) {
    return leanops::dropout(x, module->options.p(), /*training=*/true);
  }

  template <class Layer>
  static Tensor feed(Layer& layer, const Tensor& x) {
    return layer->linear2(drop(layer->dropout, layer->linear1(x).relu()));
  }

  static Tensor of(Encoder::Stock& layer, const Inputs& in) {
    const Tensor x = layer->norm1(in.x + drop(layer->dropout1, attend(layer->self_attn, in.x, in.x)));
    return layer->norm2(x + drop(layer->dropout2, feed(layer, x)));
  }

  static Tensor of(Decoder::Stock& layer, const Inputs& in) {
    Tensor x = layer->norm1(in.x + drop(layer->dropout1, attend(layer->self_attn, in.x, in.x)));
    x = layer->norm2(x + drop(layer->dropout2, attend(layer->multihead_attn, x, in.memory)));
    return layer->norm3(x + drop(layer->dropout3, feed(layer, x)));
  }
};

template <class Kind>
class TransformerLayer : public testing::Test {
 protected:
  using Ours = typename Kind::Ours;
  using Stock = typename Kind::Stock;
  using Options = typename Kind::Options;

  static Options options(double p = 0) { return Options(kWidth, kHeads).dim_feedforward(kHidden).dropout(p); }

  void SetUp() override {
    at::manual_seed(0);
    build(options());
  }

  /// Both layers anew, in float64, with the same random parameters.
  void build(const Options& given, at::Device device = at::kCPU) {
    ours = Ours(given);
    stock = Stock(given);
    randomise(*stock);
    copy_parameters(*stock, *ours);
    ours->to(device, at::kDouble);
    stock->to(device, at::kDouble);
  }

  /// The output, and the gradient of everything that has one.
  static Results results_of(const Tensor& y, const Module& layer, const Inputs& in) {
    Results wanted = layer.named_parameters();
    wanted.insert("x", in.x);
    if (Kind::kHasMemory) wanted.insert("memory", in.memory);
    if (in.mask.defined() && in.mask.requires_grad()) wanted.insert("mask", in.mask);
    const Tensor upstream = at::arange(y.numel(), at::kDouble).square().sin().view(y.sizes()).to(y.options());
    const Tensors gradients = torch::autograd::grad({y}, wanted.values(), {upstream});
    Results results{{"y", y}};
    for (size_t i = 0; i < gradients.size(); ++i) results.insert(wanted[i].key(), gradients[i]);
    return results;
  }

  template <class Layer>
  static Results results_of(Layer& layer, const Inputs& in) {
    return results_of(Kind::call(layer, in), *layer, in);
  }

  void expect_agreement(const Inputs& in) { expect_close(results_of(ours, in), results_of(stock, in)); }

  template <class Change>
  void change_both(const Change& change) {
    change(*ours);
    change(*stock);
  }

  /// Also checks that the refused call drew nothing.
  template <class Error>
  static testing::AssertionResult refuses_by_name(const std::function<void()>& call, const std::string& text) {
    at::manual_seed(1);
    testing::AssertionResult result = refuses<Error>(call, c10::str("leanops.nn.", Kind::kName, ": ", text));
    const Tensor next = at::rand({4});
    at::manual_seed(1);
    if (result && !same(next, at::rand({4}))) return testing::AssertionFailure() << "it drew random numbers";
    return result;
  }

  template <class Error>
  testing::AssertionResult refuses_call(const Inputs& in, const std::string& text = "") {
    return refuses_by_name<Error>([&] { Kind::call(ours, in); }, text);
  }

  Ours ours = nullptr;
  Stock stock = nullptr;
};

struct KindName {
  template <class Kind>
  static std::string GetName(int /*index*/) {
    return Kind::kHasMemory ? "decoder" : "encoder";
  }
};

using Kinds = testing::Types<Encoder, Decoder>;
TYPED_TEST_SUITE(TransformerLayer, Kinds, KindName);

// What it computes

TYPED_TEST(TransformerLayer, GivesTorchsOutputAndGradientsWithEachActivationAndMask) {
  const torch::nn::activation_t activations[] = {torch::kReLU, torch::kGELU, [](const Tensor& x) { return x.sin(); }};
  for (const at::DeviceType device : usable_devices()) {
    for (const auto& activation : activations) {
      SCOPED_TRACE(c10::str(device, ", activation ", activation.index()));
      this->build(this->options().activation(activation), device);
      const Inputs in = unmasked(device);
      for (const Inputs& masked : {in, with_biases(in), with_padding(in), with_padding(with_biases(in))}) {
        SCOPED_TRACE(c10::str("mask ", masked.mask.defined(), ", padding ", masked.padding.defined()));
        this->expect_agreement(masked);
      }
    }
  }
}

TYPED_TEST(TransformerLayer, BroadcastsAMaskAndGivesItAGradientAsTorchDoes) {
  Inputs in = with_padding(unmasked());
  in.memory_mask = at::randn({1, kMemoryLength}, at::kDouble);
  for (const auto& shape : std::vector<std::vector<int64_t>>{{kLength, kLength}, {1, kLength}, {kLength}}) {
    in.mask = at::randn(shape, at::kDouble).requires_grad_();
    this->expect_agreement(in);
  }
}

TYPED_TEST(TransformerLayer, TakesAMaskOfAnotherFloatingDtypeAsTorchDoes) {
  for (const auto& [dtype, mask_dtype] :
       {std::pair(at::kDouble, at::kFloat), std::pair(at::kFloat, at::kDouble), std::pair(at::kFloat, at::kBFloat16)}) {
    this->change_both([dtype = dtype](Module& layer) { layer.to(dtype); });
    Inputs in = with_biases(unmasked(at::kCPU, dtype));
    in.mask = in.mask.to(mask_dtype);
    EXPECT_LT(relative_error(TypeParam::call(this->ours, in), TypeParam::call(this->stock, in)), 1e-5);
  }
}

TYPED_TEST(TransformerLayer, AlsoTakesAMaskForEachHeadAndAFloatingPadding) {
  Inputs in = with_padding(with_biases(unmasked()));
  const Results expected = this->results_of(this->stock, in);
  const Tensor added = at::zeros({kBatch, kLength}, at::kDouble).masked_fill(in.padding, kHide);
  in.padding = added;
  expect_close(this->results_of(this->ours, in), expected);
  in.padding = Tensor();
  in.mask = in.mask + added.repeat_interleave(kHeads, 0).unsqueeze(1);
  expect_close(this->results_of(this->ours, in), expected);
}

TYPED_TEST(TransformerLayer, StaysFiniteWhereEveryKeyIsHidden) {
  Inputs in = with_padding(unmasked());
  in.padding[0].fill_(true);
  for (const auto& result : this->results_of(this->ours, in)) {
    EXPECT_TRUE(result->isfinite().all().equal(at::ones({}, at::kBool))) << result.key();
  }
  EXPECT_LT(relative_error(TypeParam::call(this->ours, in).slice(1, 1), TypeParam::call(this->stock, in).slice(1, 1)),
            1e-11);
}

TYPED_TEST(TransformerLayer, ErrsAtMostTwiceAsMuchAsTorchUnderAutocast) {
  for (const at::DeviceType device : usable_devices()) {
    this->build(this->options().activation(torch::kGELU), device);
    Inputs in = unmasked(device);
    const Results exact = this->results_of(this->stock, in);
    this->change_both([](Module& layer) { layer.to(at::kFloat); });
    in.x = in.x.to(at::kFloat);
    in.memory = in.memory.to(at::kFloat);

    const at::ScalarType before = at::autocast::get_autocast_dtype(device);
    at::autocast::set_autocast_dtype(device, at::kBFloat16);
    at::autocast::set_autocast_enabled(device, true);
    const Tensor our_y = TypeParam::call(this->ours, in), stock_y = TypeParam::call(this->stock, in);
    at::autocast::set_autocast_enabled(device, false);
    at::autocast::set_autocast_dtype(device, before);
    at::autocast::clear_cache();

    const Results torchs = this->results_of(stock_y, *this->stock, in);
    for (const auto& result : this->results_of(our_y, *this->ours, in)) {
      const std::string& name = result.key();
      EXPECT_EQ(result->dtype(), torchs[name].dtype()) << name;
      EXPECT_LE(relative_error(*result, exact[name]), 2 * relative_error(torchs[name], exact[name]) + 1e-6) << name;
    }
  }
}

// Dropout

TYPED_TEST(TransformerLayer, DropsNothingInEval) {
  for (const at::DeviceType device : usable_devices()) {
    this->build(this->options(kP), device);
    this->change_both([](Module& layer) { layer.eval(); });
    this->expect_agreement(with_padding(with_biases(unmasked(device))));
  }
}

TYPED_TEST(TransformerLayer, DropsInEachOfTorchsPlacesAtThatChildsRate) {
  for (const at::DeviceType device : usable_devices()) {
    this->build(this->options(kP), device);
    this->change_both([](auto& layer) {
      double p = 0.05;
      layer.self_attn->options.dropout(p);
      for (const auto& dropout : dropouts_of(layer)) dropout->options.p(p += 0.1);
    });
    const Inputs in = unmasked(device);
    at::manual_seed(1);
    const Results actual = this->results_of(this->ours, in);
    at::manual_seed(1);
    expect_close(actual, this->results_of(Steps::of(this->stock, in), *this->stock, in));
    EXPECT_GT(relative_error(TypeParam::call(this->ours, in), actual["y"]), 0.1);
  }
}

// At p = 1 torch's masks and ours are the same.
TYPED_TEST(TransformerLayer, ObeysEachChildsOwnMode) {
  this->build(this->options(1));
  const Inputs in = unmasked();
  for (const std::string& name : this->stock->named_children().keys()) {
    SCOPED_TRACE(name);
    this->change_both([&](Module& layer) {
      layer.eval();
      layer.named_children()[name]->train();
    });
    this->expect_agreement(in);
  }
}

TYPED_TEST(TransformerLayer, DropsTheSameOnEveryDeviceIfPortable) {
  this->build(this->options(kP));
  at::manual_seed(1);
  const Tensor expected = TypeParam::call(this->ours, unmasked());
  this->ours->portable = true;
  for (const at::DeviceType device : usable_devices()) {
    this->ours->to(device);
    at::manual_seed(1);
    EXPECT_LT(relative_error(TypeParam::call(this->ours, unmasked(device)), expected), 1e-11);
  }
}

// As a module

TYPED_TEST(TransformerLayer, StartsAndResetsWithTorchsWeightsForASeed) {
  at::manual_seed(1);
  typename TypeParam::Ours ours(kWidth, kHeads);
  at::manual_seed(1);
  typename TypeParam::Stock stock(kWidth, kHeads);
  EXPECT_EQ(ours->named_modules().keys(), stock->named_modules().keys());
  expect_same_parameters(*ours, *stock);

  this->change_both([](auto& layer) {
    at::manual_seed(2);
    layer.reset_parameters();
  });
  expect_same_parameters(*this->ours, *this->stock);
}

TYPED_TEST(TransformerLayer, LoadsTorchsArchivesAndTorchLoadsItsOwn) {
  const auto pass = [this](auto& source, auto& target) {
    randomise(*source);
    std::stringstream archive;
    torch::save(source, archive);
    torch::load(target, archive);
    expect_same_parameters(*source, *target);
    this->expect_agreement(unmasked());
  };
  pass(this->stock, this->ours);
  pass(this->ours, this->stock);
}

TYPED_TEST(TransformerLayer, FollowsLaterChangesToItsOptionsAndChildren) {
  this->change_both([](auto& layer) {
    at::manual_seed(1);
    layer.options.activation(torch::kGELU);
    layer.norm1->options.eps(0.3);
    layer.self_attn->options.num_heads(2 * kHeads);
    layer.norm2 = layer.replace_module(
        "norm2", torch::nn::LayerNorm(torch::nn::LayerNormOptions({kWidth}).elementwise_affine(false).eps(0.1)));
    layer.linear1 =
        layer.replace_module("linear1", torch::nn::Linear(torch::nn::LinearOptions(kWidth, kHidden).bias(false)));
    layer.to(at::kDouble);
  });
  this->expect_agreement(unmasked());
}

TYPED_TEST(TransformerLayer, ClonesIntoALayerOfItsOwn) {
  this->ours->portable = true;
  this->change_both([](auto& layer) { layer.norm1->options.eps(0.3); });
  typename TypeParam::Ours clone = std::dynamic_pointer_cast<typename TypeParam::Ours::Impl>(this->ours->clone());
  randomise(*this->ours);
  EXPECT_TRUE(clone->portable);
  const Inputs in = unmasked();
  expect_close(this->results_of(clone, in), this->results_of(this->stock, in));
}

TYPED_TEST(TransformerLayer, HasTorchsDefaultArgumentsInAnAnyModule) {
  const Inputs in = with_biases(unmasked());
  torch::nn::AnyModule ours(this->ours), stock(this->stock);
  const auto expect_same_with = [&](const auto&... arguments) {
    EXPECT_LT(relative_error(ours.forward(arguments...), stock.forward(arguments...)), 1e-11);
  };
  if constexpr (TypeParam::kHasMemory) {
    expect_same_with(in.x, in.memory);
    expect_same_with(in.x, in.memory, in.mask);
  } else {
    expect_same_with(in.x);
    expect_same_with(in.x, in.mask);
  }
}

TYPED_TEST(TransformerLayer, SkipsPaddingWithTheSameMasks) {
  this->build(this->options(kP));
  const Inputs in = with_padding(with_biases(unmasked()));
  const Tensor real = in.padding.logical_not().t().unsqueeze(2);
  at::manual_seed(1);
  const Results expected = this->results_of(TypeParam::call(this->ours, in) * real, *this->ours, in);
  at::manual_seed(1);
  const Tensor y = TypeParam::skip(this->ours, in);
  EXPECT_TRUE(y.equal(y * real));
  expect_close(this->results_of(y * real, *this->ours, in), expected);
  EXPECT_THROW(TypeParam::skip(this->ours, in).sum().backward(), c10::Error);
}

TYPED_TEST(TransformerLayer, PrintsWhoseItIs) {
  const std::string name = c10::str("leanops::nn::", TypeParam::kName);
  EXPECT_EQ(c10::str(this->ours).find(name + "(\n  (self_attn)"), 0U);
  this->ours->portable = true;
  EXPECT_EQ(c10::str(this->ours).find(name + "(portable=true)("), 0U);
}

TEST(TransformerStack, OfOursLoadsTheLayersOfTorchsEncoder) {
  const auto options = Encoder::Options(kWidth, kHeads).dim_feedforward(kHidden).dropout(0);
  torch::nn::TransformerEncoder stock(torch::nn::TransformerEncoderOptions(options, 2));
  randomise(*stock);
  torch::nn::Sequential layers(Encoder::Ours{options}, Encoder::Ours{options});
  const auto ours = std::make_shared<Module>();
  ours->register_module("layers", layers);

  std::stringstream archive;
  torch::save(stock, archive);
  torch::load(ours, archive);
  const Tensor x = unmasked(at::kCPU, at::kFloat).x;
  EXPECT_LT(relative_error(layers->forward(x), stock(x)), 1e-5);
}

TEST(TransformerStack, OfTorchsThrowsOnALayerOfOurs) {
  torch::nn::TransformerEncoder stock(torch::nn::TransformerEncoderOptions(Encoder::Options(kWidth, kHeads), 0));
  stock->layers->push_back(Encoder::Ours(kWidth, kHeads));
  EXPECT_TRUE(refuses<c10::Error>([&] { stock(unmasked(at::kCPU, at::kFloat).x); }, "Unable to cast"));
}

// Bad input

TYPED_TEST(TransformerLayer, RefusesBadOptions) {
  const std::pair<typename TypeParam::Options, const char*> rows[] = {
      {this->options().d_model(0), "d_model must be at least 1, but got 0"},
      {this->options().nhead(0), "nhead must be a positive divisor of d_model, 24, but got 0"},
      {this->options().nhead(5), "nhead must be a positive divisor of d_model, 24, but got 5"},
      {this->options().dim_feedforward(-1), "dim_feedforward must be at least 0, but got -1"},
      {this->options(1.5), "dropout must be between 0 and 1, but got 1.5"},
      {this->options(std::numeric_limits<double>::quiet_NaN()), "dropout must be between 0 and 1, but got nan"},
      {this->options().activation(std::function<Tensor(const Tensor&)>()), "activation must"},
  };
  for (const auto& row : rows) {
    const auto build = [&] { const typename TypeParam::Ours layer(row.first); };
    EXPECT_TRUE(this->template refuses_by_name<c10::ValueError>(build, row.second));
  }
}

TYPED_TEST(TransformerLayer, RefusesBadInputs) {
  this->build(this->options(kP));
  const Inputs good = with_padding(with_biases(unmasked()));
  const auto with = [&](Tensor Inputs::* field, const Tensor& value) {
    Inputs in = good;
    in.*field = value;
    return in;
  };
  const auto bad_value = [&](Tensor Inputs::* field, const Tensor& value, const std::string& text = "") {
    return this->template refuses_call<c10::ValueError>(with(field, value), text);
  };
  const auto bad_type = [&](Tensor Inputs::* field, const Tensor& value, const std::string& text = "") {
    return this->template refuses_call<c10::TypeError>(with(field, value), text);
  };
  const std::string input = TypeParam::kInput;
  EXPECT_TRUE(bad_value(&Inputs::x, {}, input + " is an undefined tensor"));
  EXPECT_TRUE(bad_type(&Inputs::x, good.x.to(at::kLong), input + " must be float32"));
  EXPECT_TRUE(bad_type(&Inputs::x, good.x.to(at::kFloat)));
  EXPECT_TRUE(bad_value(&Inputs::x, good.x.sum()));
  EXPECT_TRUE(bad_value(&Inputs::x, good.x.unsqueeze(0)));
  EXPECT_TRUE(bad_value(&Inputs::x, good.x.slice(2, 1)));
  EXPECT_TRUE(bad_type(&Inputs::mask, good.mask.isinf(), input + "_mask must be floating"));
  EXPECT_TRUE(bad_value(&Inputs::mask, good.mask.slice(1, 1)));
  EXPECT_TRUE(bad_value(&Inputs::mask, good.mask.to(at::kMeta)));
  EXPECT_TRUE(bad_value(&Inputs::padding, good.padding.t()));
  EXPECT_TRUE(bad_type(&Inputs::padding, good.padding.to(at::kLong)));
  if (!TypeParam::kHasMemory) return;
  EXPECT_TRUE(bad_value(&Inputs::memory, {}, "memory is an undefined tensor"));
  EXPECT_TRUE(bad_type(&Inputs::memory, good.memory.to(at::kFloat)));
  EXPECT_TRUE(bad_value(&Inputs::memory, good.memory.slice(1, 0, 1)));
  EXPECT_TRUE(bad_value(&Inputs::memory, good.memory.slice(2, 1)));
  EXPECT_TRUE(bad_type(&Inputs::memory_mask, good.memory_mask.isinf(), "memory_mask must be floating"));
  EXPECT_TRUE(bad_value(&Inputs::memory_mask, good.mask));
  EXPECT_TRUE(bad_value(&Inputs::memory_padding, good.padding));
}

TYPED_TEST(TransformerLayer, RefusesChildrenThatItCannotFollow) {
  using Impl = typename TypeParam::Ours::Impl;
  const auto refuses_after = [this](const std::function<void(Impl&)>& change, const std::string& text = "") {
    this->build(this->options(kP));
    change(*this->ours);
    return this->template refuses_call<c10::ValueError>(unmasked(), text);
  };
  const auto attention = [](const torch::nn::MultiheadAttentionOptions& options) {
    return [=](Impl& layer) { layer.self_attn = torch::nn::MultiheadAttention(options); };
  };
  const auto usual = [] { return torch::nn::MultiheadAttentionOptions(kWidth, kHeads); };
  EXPECT_TRUE(refuses_after(attention(usual().add_zero_attn(true)), "attention's add_zero_attn must be false"));
  EXPECT_TRUE(refuses_after(attention(usual().add_bias_kv(true)), "attention's add_bias_kv must be false"));
  EXPECT_TRUE(refuses_after(attention(usual().kdim(8)), "attention's kdim and vdim must"));
  EXPECT_TRUE(refuses_after(
      [](Impl& layer) { layer.norm2 = torch::nn::LayerNorm(torch::nn::LayerNormOptions({kBatch, kWidth})); },
      "a norm's normalized_shape must be [d_model], but got [4, 24]"));
  EXPECT_TRUE(refuses_after([](Impl& layer) { layer.options.activation(std::function<Tensor(const Tensor&)>()); },
                            "activation must"));
  EXPECT_TRUE(refuses_after([](Impl& layer) { layer.self_attn->options.num_heads(0); }));
  EXPECT_TRUE(refuses_after([](Impl& layer) { layer.dropout2->options.p(2); }));
  EXPECT_TRUE(refuses_after([](Impl& layer) { layer.norm2->options.eps(-1); }));
}

}  // namespace
}  // namespace leanops::test
