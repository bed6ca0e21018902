// The modules: LibTorch's idioms, stored forms, and life in a long-running, threaded app.

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <leanops/leanops.h>
#include <malloc.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/cuda.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/serialize.h>

#include <cstdlib>
#include <functional>
#include <future>
#include <set>
#include <sstream>

#include "tests/cpp/support.h"

// AddressSanitizer's hooks: it keeps a heap of its own, and aborts on a request that it cannot meet.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" __attribute__((weak)) LEANOPS_API size_t __sanitizer_get_current_allocated_bytes();
extern "C" LEANOPS_API const char* __asan_default_options() {
  return "allocator_may_return_null=1";
}
// NOLINTEND(bugprone-reserved-identifier)

namespace leanops::test {
namespace {

using torch::nn::Module;
using ModulePointer = std::shared_ptr<Module>;
using Parameters = torch::OrderedDict<std::string, at::Tensor>;
using X = const at::Tensor&;  // [rows, kWidth]

constexpr int64_t kWidth = 24;
constexpr double kP = 0.25;

// The table

struct ModuleRow : Named {
  std::function<ModulePointer()> make;
  std::function<at::Tensor(Module&, X)> call;
  /// The first call of a new module, in terms of the functions.
  at::Tensor (*function)(const Parameters&, X, bool training);
  std::vector<std::string> parameters;
  std::string printed;
};

template <class Holder>
at::Tensor forward(Module& module, X x) {
  return module.as<Holder>()->forward(x);
}

template <>
at::Tensor forward<nn::Value>(Module& module, X x) {
  return x + module.as<nn::Value>()->forward({x.size(0)});
}

template <>
at::Tensor forward<nn::BiasDropoutAddNorm>(Module& module, X x) {
  return std::get<0>(module.as<nn::BiasDropoutAddNorm>()->forward(x, x));
}

template <>
at::Tensor forward<nn::ScaledDotProductAttention>(Module& module, X x) {
  return module.as<nn::ScaledDotProductAttention>()->forward(x, x.slice(0, 0, 3), x.slice(0, 0, 3), {},
                                                             /*is_causal=*/true, /*scale=*/0.01);
}

template <class Holder, class Options>
ModuleRow module_row(const char* name, const Options& options, const char* printed, std::vector<std::string> parameters,
                     at::Tensor (*function)(const Parameters&, X, bool)) {
  return {{name}, [=] { return Holder(options).ptr(); }, forward<Holder>, function, std::move(parameters), printed};
}

std::vector<ModuleRow> modules() {
  return {
      module_row<nn::Dropout>("Dropout", kP, "Dropout(p=0.25, inplace=false)", {},
                              [](const Parameters&, X x, bool training) { return leanops::dropout(x, kP, training); }),
      module_row<nn::Dropout>("PortableSharedDropout", nn::DropoutOptions(kP).shared_dims({0}).portable(true),
                              "Dropout(p=0.25, portable=true, inplace=false, shared_dims=[0])", {},
                              [](const Parameters&, X x, bool training) {
                                return dropout(x, kP, training, DropoutOptions().shared_dims({0}).key(new_key()));
                              }),
      module_row<nn::CudnnDropout>(
          "CudnnDropout", kP, "CudnnDropout(p=0.25)", {},
          [](const Parameters&, X x, bool training) { return cudnn_dropout(x, kP, training); }),
      module_row<nn::CudnnDropout>("SeededCudnnDropout", nn::CudnnDropoutOptions(kP).seed(7),
                                   "CudnnDropout(p=0.25, seed=7)", {},
                                   [](const Parameters&, X x, bool training) {
                                     const auto state = c10::make_intrusive<CudnnDropoutState>(7);
                                     return cudnn_dropout(x, kP, training, CudnnDropoutOptions().state(state));
                                   }),
      module_row<nn::Bias>("Bias", kWidth, "Bias(24, dim=-1, backend=auto)", {"bias"},
                           [](const Parameters& own, X x, bool) { return x + own["bias"]; }),
      module_row<nn::Bias>("CublasBias", nn::BiasOptions(kWidth).dim(1).backend("cublas"),
                           "Bias(24, dim=1, backend=cublas)", {"bias"},
                           [](const Parameters& own, X x, bool) { return x + own["bias"]; }),
      module_row<nn::Value>("Value", nn::ValueOptions(at::ones({kWidth})).frozen(false),
                            "Value(shape=[24], frozen=false)", {"value"},
                            [](const Parameters& own, X x, bool) { return x + own["value"]; }),
      module_row<nn::BiasDropoutAdd>("BiasDropoutAdd", nn::BiasDropoutAddOptions(kWidth).p(kP).activation("gelu"),
                                     "BiasDropoutAdd(24, p=0.25, activation=gelu, bias=true)", {"bias"},
                                     [](const Parameters& own, X x, bool training) {
                                       return bias_dropout_add(x, own["bias"], {}, kP, training,
                                                               BiasDropoutAddOptions().activation("gelu"));
                                     }),
      module_row<nn::BiasDropoutAdd>("PortableDropoutAdd",
                                     nn::BiasDropoutAddOptions(kWidth).p(kP).bias(false).portable(true),
                                     "BiasDropoutAdd(24, p=0.25, portable=true, activation=none, bias=false)", {},
                                     [](const Parameters&, X x, bool training) {
                                       return dropout(x, kP, training, DropoutOptions().key(new_key()));
                                     }),
      module_row<nn::BiasDropoutAddNorm>("LayerNorm", nn::BiasDropoutAddNormOptions(kWidth).p(kP),
                                         "BiasDropoutAddNorm(24, p=0.25, norm=layer, eps=1e-05, bias=true)",
                                         {"bias", "norm_weight", "norm_bias"},
                                         [](const Parameters& own, X x, bool training) {
                                           return std::get<0>(bias_dropout_add_norm(
                                               x, own["bias"], x, own["norm_weight"], own["norm_bias"], kP, training));
                                         }),
      module_row<nn::BiasDropoutAddNorm>(
          "PortableRmsNorm",
          nn::BiasDropoutAddNormOptions(kWidth).p(kP).norm("rms").eps(0.5).bias(false).out_dtype(at::kHalf).portable(
              true),
          "BiasDropoutAddNorm(24, p=0.25, portable=true, norm=rms, eps=0.5, bias=false, out_dtype=float16)",
          {"norm_weight"},
          [](const Parameters& own, X x, bool training) {
            const auto options = BiasDropoutAddNormOptions().norm("rms").eps(0.5).out_dtype(at::kHalf).key(new_key());
            return std::get<0>(bias_dropout_add_norm(x, {}, x, own["norm_weight"], {}, kP, training, options));
          }),
      module_row<nn::ScaledDotProductAttention>(
          "PortableAttention", nn::ScaledDotProductAttentionOptions(kP).portable(true),
          "ScaledDotProductAttention(p=0.25, portable=true)", {},
          [](const Parameters&, X x, bool training) {
            const auto options = ScaledDotProductAttentionOptions().scale(0.01).dropout_key(new_key());
            return leanops::scaled_dot_product_attention(x, x.slice(0, 0, 3), x.slice(0, 0, 3), {}, training ? kP : 0,
                                                         true, options);
          }),
  };
}

template <class Holder>
std::string saved(const Holder& module) {
  std::ostringstream stream;
  torch::save(module, stream);
  return stream.str();
}

template <class Holder>
void restore(Holder module, const std::string& bytes, std::optional<at::Device> device = std::nullopt) {
  torch::load(module, bytes.data(), bytes.size(), device);
}

std::string bytes_of(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.cpu().contiguous();
  return {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()};
}

int64_t host_bytes_in_use() {
  if (__sanitizer_get_current_allocated_bytes) return static_cast<int64_t>(__sanitizer_get_current_allocated_bytes());
  const auto heap = mallinfo2();
  return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
}

int64_t device_bytes_in_use(at::Device device) {
  if (device.is_cpu()) return 0;
  torch::cuda::synchronize();
  return c10::getDeviceAllocator(device.type())->getDeviceStats(0).allocated_bytes[0].current;
}

class EveryModule : public TableTest<ModuleRow> {
 protected:
  void SetUp() override {
    TableTest::SetUp();
    if (IsSkipped()) return;
    x = at::randn({5, kWidth}).to(device);
    module = row.make();
    for (const at::Tensor& parameter : module->parameters()) parameter.detach().normal_();
    module->to(device);
  }

  at::Tensor seeded_call(Module& callee) const {
    at::manual_seed(1);
    return row.call(callee, x);
  }

  at::Tensor seeded_function(bool training) const {
    at::manual_seed(1);
    return row.function(module->named_parameters(), x, training);
  }

  /// Forward and backward, as the bytes of the output and of x's gradient.
  std::string step(Module& callee) const {
    const at::Tensor input = x.detach().requires_grad_(), output = row.call(callee, input);
    return bytes_of(output) + bytes_of(torch::autograd::grad({output}, {input}, {x.to(output.dtype())})[0]);
  }

  at::Tensor x;
  ModulePointer module;
};

TEST_P(EveryModule, PrintsItsOptionsAndNamesItsParameters) {
  EXPECT_EQ(c10::str(*module), "leanops::nn::" + row.printed);
  EXPECT_EQ(module->named_parameters().keys(), row.parameters);
}

TEST_P(EveryModule, EqualsItsFunctionInEvalAndInTraining) {
  for (const bool training : {false, true}) {
    module->train(training);
    EXPECT_TRUE(same(seeded_call(*module), seeded_function(training))) << "training: " << training;
  }
}

TEST_P(EveryModule, FollowsToAndTrainsEachParameter) {
  module->to(at::kDouble);
  x = x.to(at::kDouble).requires_grad_();
  const at::Tensor y = seeded_call(*module);
  EXPECT_TRUE(same(y, seeded_function(true)));
  y.square().sum().backward();
  for (const at::Tensor& parameter : module->parameters()) {
    EXPECT_EQ(parameter.grad().scalar_type(), at::kDouble);
    EXPECT_TRUE(parameter.grad().any().item<bool>());
  }
}

TEST_P(EveryModule, HasACloneThatGoesOnAloneFromTheSamePoint) {
  row.call(*module, x);
  const ModulePointer clone = module->clone();
  const at::Tensor next = seeded_call(*module);
  for (const at::Tensor& parameter : module->parameters()) parameter.detach().zero_();
  EXPECT_TRUE(same(seeded_call(*clone), next));
}

TEST_P(EveryModule, ResumesExactlyAfterSaveAndLoad) {
  row.call(*module, x);
  const ModulePointer loaded = row.make();
  restore(loaded, saved(module), device);
  for (int call = 0; call < 2; ++call) EXPECT_TRUE(same(seeded_call(*loaded), seeded_call(*module)));
}

TEST_P(EveryModule, GivesManyThreadsTheResultsThatOneWouldGet) {
  constexpr int kThreads = 4, kSteps = 6;
  std::multiset<std::string> serial, threaded;
  const ModulePointer clone = module->clone();
  at::manual_seed(1);
  for (int i = 0; i < kThreads * kSteps; ++i) serial.insert(step(*clone));

  at::manual_seed(1);
  std::array<std::future<std::multiset<std::string>>, kThreads> workers;
  for (auto& worker : workers) {
    worker = std::async(std::launch::async, [&] {
      c10::OptionalStreamGuard own_stream;
      if (device.is_cuda())
        own_stream.reset_stream(c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(x.device()));
      std::multiset<std::string> results;
      for (int i = 0; i < kSteps; ++i) results.insert(step(*module));
      return results;
    });
  }
  for (auto& worker : workers) threaded.merge(worker.get());
  EXPECT_TRUE(threaded == serial);
}

TEST_P(EveryModule, WorksAfterRunningOutOfMemory) {
  const at::Tensor beyond_any_address_space = x[0].expand({int64_t{1} << 44, kWidth});
  EXPECT_TRUE(refuses<c10::Error>([&] { row.call(*module, beyond_any_address_space); }, "memory"));
  // Like torch's generator, a state may have moved on before the allocation failed.
  if (auto* cudnn = module->as<nn::CudnnDropout>(); cudnn && cudnn->state) cudnn->state->manual_seed(7);
  EXPECT_TRUE(same(seeded_call(*module), seeded_function(true)));
}

LEANOPS_TEST_TABLE(EveryModule, modules());

using AllModules = TableTest<Named>;

TEST_P(AllModules, LeakNothingInTenThousandSteps) {
  if (device.is_cuda() && std::getenv("PYTORCH_NO_CUDA_MEMORY_CACHING")) {
    GTEST_SKIP() << "torch counts device memory only in its caching allocator";
  }
  const std::vector<ModuleRow> rows = modules();
  std::vector<ModulePointer> built;
  for (const ModuleRow& each : rows) built.emplace_back(each.make())->to(device);
  const at::Tensor x = at::randn({2, kWidth}).to(device).requires_grad_();
  const auto run = [&](size_t steps) {
    for (size_t i = 0; i < steps; ++i) rows[i % rows.size()].call(*built[i % rows.size()], x).sum().backward();
    const int64_t on_device = device_bytes_in_use(device);
    return std::pair(host_bytes_in_use(), on_device);
  };
  constexpr size_t kSteps = 10000;
  const auto [host_before, device_before] = run(kSteps / 10);
  const auto [host_after, device_after] = run(kSteps);
  EXPECT_EQ(device_after, device_before);
  // Less than malloc's smallest block in each step of one module.
  EXPECT_LT(host_after - host_before, static_cast<int64_t>(32 * kSteps / rows.size()));
}

TEST_P(AllModules, RunInsideSequentialWithTheirDefaultArguments) {
  torch::nn::Sequential model(nn::Value(at::ones({4000})), nn::Bias(4000), nn::BiasDropoutAdd(4000, kP),
                              nn::Dropout(kP), nn::CudnnDropout(kP, 7));
  model->to(device);
  const at::Tensor kept = model->forward(at::IntArrayRef{5}) != 0;
  const double share = std::pow(1 - kP, 3);
  EXPECT_NEAR(kept.to(at::kDouble).mean().item<double>(), share, 5 * std::sqrt(share * (1 - share) / (5 * 4000)));
  model->eval();
  EXPECT_TRUE(same(model->forward(), at::ones({4000})));
  EXPECT_TRUE(same(model->clone()->as<torch::nn::Sequential>()->forward(), at::ones({4000})));
}

TEST_P(AllModules, StartOnTheGivenDeviceInTheGivenDtype) {
  const nn::BiasDropoutAddNorm norm(nn::BiasDropoutAddNormOptions(3).device(device).dtype(at::kHalf));
  const nn::BiasDropoutAdd add(nn::BiasDropoutAddOptions(3).device(device).dtype(at::kHalf));
  const nn::Bias bias(nn::BiasOptions(3).device(device).dtype(at::kHalf));
  const nn::Value constant(nn::ValueOptions(at::full({3}, 2, at::kLong)).device(device).dtype(at::kHalf));
  for (const auto& [parameter, number] : {std::pair{norm->bias, 0},
                                          {norm->norm_weight, 1},
                                          {norm->norm_bias, 0},
                                          {add->bias, 0},
                                          {bias->bias, 0},
                                          {constant->value, 2}}) {
    EXPECT_EQ(parameter.device().type(), device.type());
    EXPECT_TRUE(same(parameter, at::full({3}, number, at::kHalf)));
  }
}

LEANOPS_TEST_TABLE(AllModules, std::vector<Named>{{"on"}});

// One module at a time

TEST(Modules, RefuseBadOptionsWhenBuilt) {
  const std::pair<void (*)(), const char*> bad_values[] = {
      {[] { nn::Dropout(1.5); }, "p must be"},
      {[] { nn::CudnnDropout(-1.0); }, "p must be"},
      {[] { nn::Bias(-1); }, "leanops.nn.Bias: features"},
      {[] { nn::Bias(nn::BiasOptions(3).backend("blas")); }, "backend must be"},
      {[] { nn::BiasDropoutAdd(3, 2.0); }, "p must be"},
      {[] { nn::BiasDropoutAdd(nn::BiasDropoutAddOptions(3).activation("tanh")); }, "activation must be"},
      {[] { nn::BiasDropoutAddNorm(nn::BiasDropoutAddNormOptions(3).norm("batch")); }, "norm must be"},
      {[] { nn::BiasDropoutAddNorm(nn::BiasDropoutAddNormOptions(3).eps(-1)); }, "eps must be"},
      {[] { nn::Value{at::Tensor()}; }, "leanops.nn.Value: data"},
      {[] { nn::Value::from_json(R"({"value": [1, 2)"); }, "JSON"},
  };
  for (const auto& [build, message] : bad_values) EXPECT_TRUE(refuses<c10::ValueError>(build, message));
  EXPECT_TRUE(refuses<c10::TypeError>([] { nn::Bias(nn::BiasOptions(3).dtype(at::kInt)); }, "dtype must be"));
  EXPECT_TRUE(refuses<c10::TypeError>([] { nn::Value(at::ones({3}, at::kInt)); }, "data must be"));
}

TEST(Dropout, OverwritesItsInputOnlyIfInPlace) {
  const at::Tensor x = at::ones({64});
  nn::Dropout()(x);
  EXPECT_TRUE(x.all().item<bool>());
  EXPECT_TRUE(nn::Dropout(nn::DropoutOptions().inplace(true))(x).is_same(x));
  EXPECT_FALSE(x.all().item<bool>());
}

TEST(BiasDropoutAdd, TakesItsResidualThroughSequential) {
  const at::Tensor x = at::randn({2, 3}), residual = at::randn({2, 3});
  EXPECT_TRUE(same(torch::nn::Sequential(nn::BiasDropoutAdd(3))->forward(x, residual), x + residual));
}

TEST(Value, TrainsOnlyWhileUnfrozen) {
  nn::Value constant(at::ones({2}));
  EXPECT_FALSE(constant->forward({3}).requires_grad());
  constant->unfreeze();
  constant->forward({3}).sum().backward();
  EXPECT_TRUE(same(constant->value.grad(), at::full({2}, 3.0)));
  EXPECT_TRUE(constant->clone()->parameters()[0].requires_grad());
  constant->freeze();
  EXPECT_FALSE(constant->value.requires_grad() || constant->value.grad().defined());
}

TEST(Value, SharesMemoryWithNeitherItsDataNorItsOutput) {
  const at::Tensor data = at::ones({2});
  nn::Value constant(data);
  data.zero_();
  constant->forward().zero_();
  EXPECT_TRUE(same(constant->value, at::ones({2})));
  constant->value.zero_();
  constant->reset_parameters();
  EXPECT_TRUE(same(constant->value, at::ones({2})));
}

TEST(Value, RoundTripsThroughJson) {
  const nn::Value parsed = nn::Value::from_json(R"({"value": [[0.1, "inf"]], "precision": "Half", "frozen": false})");
  const nn::Value again = nn::Value::from_json(parsed->to_json());
  EXPECT_TRUE(same(again->value, at::tensor({0.1F, INFINITY}).view({1, 2}).to(at::kHalf)));
  EXPECT_TRUE(again->value.requires_grad());
}

TEST(CudnnDropout, RefusesAnArchiveThatDiffersInHavingASeed) {
  const nn::CudnnDropout seeded(kP, 7), unseeded(kP);
  EXPECT_TRUE(refuses<c10::ValueError>([&] { restore(seeded, saved(unseeded)); }, "saved without a seed"));
  EXPECT_TRUE(refuses<c10::ValueError>([&] { restore(unseeded, saved(seeded)); }, "saved with a seed"));
}

TEST(CudnnDropout, RefusesATruncatedStateAndKeepsItsOwn) {
  const nn::CudnnDropout module(kP, 7);
  const at::Tensor before = module->state->get_state();
  const auto truncated = std::make_shared<Module>();
  truncated->register_buffer("state", CudnnDropoutState(8).get_state().slice(0, 0, -1));
  EXPECT_TRUE(refuses<c10::ValueError>([&] { restore(module, saved(truncated)); }, "leanops.CudnnDropoutState"));
  EXPECT_TRUE(same(module->state->get_state(), before));
}

// fixtures/modules_v1.pt is torch::save of this model, from release 0.1. Parameter i held (i, i + 1, i + 2), and the
// cuDNN layer had the seed 7 and had been called once, on the CPU. Every later release must open it.
TEST(Modules, OpenTheArchiveOfTheFirstRelease) {
  constexpr unsigned char kArchive[] = {
#include "modules_v1.inc"
  };
  nn::CudnnDropout resumed(kP, 0), original(kP, 7);
  const torch::nn::Sequential model(nn::Value(at::zeros({3})), nn::Bias(3), nn::Dropout(), resumed,
                                    nn::BiasDropoutAdd(3), nn::BiasDropoutAddNorm(3));
  const at::Tensor x = at::ones({256});
  restore(model, std::string(std::begin(kArchive), std::end(kArchive)));

  const std::vector<at::Tensor> parameters = model->parameters();
  ASSERT_EQ(parameters.size(), 6U);
  for (int i = 0; i < 6; ++i) EXPECT_TRUE(same(parameters[i], at::arange(i, i + 3, at::kFloat)));
  original(x);
  EXPECT_TRUE(same(resumed(x), original(x)));
}

}  // namespace
}  // namespace leanops::test
