// Each op, forward and backward, against ATen in float64. The sanitizers run this, so its shapes and layouts aim at
// every kernel variant, and each buffer ends where its tensor does.

#include <ATen/TensorOperators.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <leanops/bias_add.h>
#include <leanops/bias_dropout_add.h>
#include <leanops/bias_dropout_add_norm.h>
#include <leanops/cudnn_dropout.h>
#include <leanops/dropout.h>
#include <leanops/dropout_mask.h>
#include <leanops/linear.h>
#include <leanops/norm.h>
#include <leanops/value.h>
#include <torch/csrc/autograd/autograd.h>

#include <array>
#include <cmath>
#include <functional>

#include "tests/cpp/curand_draws.h"
#include "tests/cpp/known_masks.h"
#include "tests/cpp/support.h"

namespace leanops::test {
namespace {

using Sizes = std::vector<int64_t>;
using Tensors = std::vector<at::Tensor>;

constexpr double kP = 0.3;
// Large enough to matter, and to keep rows of one or two elements well conditioned.
constexpr double kEps = 0.05;

at::Tensor make_key(int64_t seed = 42, int64_t offset = 7) {
  return at::tensor({seed, offset}, at::kLong);
}

// What an op is called with

struct Layout {
  Sizes strides;  // row-major if empty
  int64_t offset = 0;
};

enum Role { kX, kResidual, kBias, kNormWeight, kNormBias, kOperands, kGradient = kOperands };
constexpr const char* kRoleNames[] = {"x", "residual", "bias", "norm_weight", "norm_bias", "the gradient"};

struct Case {
  std::string name;
  Sizes sizes;
  std::array<Layout, kOperands + 1> layouts = {};
  Sizes global_size = {}, global_offset = {};
};

/// x, the residual and the gradient share one layout.
Case laid_out(const char* name, Sizes sizes, const Layout& layout) {
  Case sample{name, std::move(sizes)};
  for (const Role role : {kX, kResidual, kGradient}) sample.layouts[role] = layout;
  return sample;
}

Case windowed(Case sample, Sizes global_size, Sizes global_offset) {
  sample.global_size = std::move(global_size);
  sample.global_offset = std::move(global_offset);
  return sample;
}

struct Precision {
  at::ScalarType x, residual, parameters;
};

const std::vector<Precision> kUniform = {{at::kFloat, at::kFloat, at::kFloat},
                                         {at::kDouble, at::kDouble, at::kDouble},
                                         {at::kHalf, at::kHalf, at::kHalf},
                                         {at::kBFloat16, at::kBFloat16, at::kBFloat16}};

const std::vector<Precision> kMixed = {
    {at::kBFloat16, at::kFloat, at::kFloat},    {at::kHalf, at::kFloat, at::kFloat},
    {at::kBFloat16, at::kBFloat16, at::kFloat}, {at::kHalf, at::kHalf, at::kFloat},
    {at::kFloat, at::kBFloat16, at::kHalf},     {at::kHalf, at::kDouble, at::kDouble}};

struct Inputs {
  const Case& sample;
  at::Tensor key;
  Tensors operands;

  const at::Tensor& operator[](Role role) const { return operands[role]; }

  template <class Options>
  Options keyed(Options options) const {
    return options.key(key).global_size(sample.global_size).global_offset(sample.global_offset);
  }

  /// What dropout multiplies by, cut from the dense mask of the whole tensor.
  at::Tensor factor(const Sizes& shared_dims = {}) const {
    const Sizes& whole = sample.global_size.empty() ? sample.sizes : sample.global_size;
    Sizes drawn = whole;
    for (const int64_t dim : shared_dims) drawn[dim] = 1;
    at::Tensor mask = dropout_mask(drawn, kP, key.cpu()).expand(whole);
    for (size_t d = 0; d < sample.global_offset.size(); ++d) {
      mask = mask.narrow(static_cast<int64_t>(d), sample.global_offset[d], sample.sizes[d]);
    }
    return mask.to(at::kDouble) / (1 - kP);
  }
};

// The table

struct Op : Named {
  std::function<Tensors(const Inputs&)> call;
  /// Gets the inputs, and what the op gave, in float64 on the CPU.
  std::function<Tensors(const Inputs&, const Tensors& got)> reference;
  int64_t bias_dim = -1;
  std::optional<at::ScalarType> first_dtype = std::nullopt;
};

Op dropout_row(const char* name, const Sizes& shared_dims, bool in_place = false) {
  return {{name},
          [=](const Inputs& in) -> Tensors {
            const auto options = in.keyed(DropoutOptions().shared_dims(shared_dims));
            const at::Tensor& x = in[kX];
            if (!in_place) return {dropout(x, kP, true, options)};
            const at::Tensor buffer = at::zeros(static_cast<int64_t>(x.storage().nbytes() / x.itemsize()), x.options());
            const at::Tensor copy = buffer.as_strided(x.sizes(), x.strides(), x.storage_offset()).copy_(x);
            dropout_(copy, kP, true, options);
            return {copy};
          },
          [=](const Inputs& in, const Tensors&) -> Tensors { return {in[kX] * in.factor(shared_dims)}; }};
}

Op bias_row(const char* name, int64_t dim, const char* backend) {
  return {{name},
          [=](const Inputs& in) -> Tensors {
            return {bias_add(in[kX], in[kBias], dim, BiasAddOptions().backend(backend))};
          },
          [=](const Inputs& in, const Tensors&) -> Tensors {
            return {(in[kX].movedim(dim, -1) + in[kBias]).movedim(-1, dim)};
          },
          dim};
}

/// The optional stages of a fused op.
enum Stage { kAddsBias = 1, kDrops = 2, kAddsResidual = 4, kAddsNormBias = 8, kAll = 15 };

std::optional<at::Tensor> operand_if(int wanted, const at::Tensor& operand) {
  return wanted ? std::optional(operand) : std::nullopt;
}

using Activate = at::Tensor (*)(const at::Tensor&);

at::Tensor identity(const at::Tensor& z) {
  return z;
}

at::Tensor reference_epilogue(const Inputs& in, int stages, Activate activate = identity) {
  at::Tensor y = activate(stages & kAddsBias ? in[kX] + in[kBias] : in[kX]);
  if (stages & kDrops) y = y * in.factor();
  return stages & kAddsResidual ? y + in[kResidual] : y;
}

Op epilogue_row(const char* name, int stages, const char* activation = "none", Activate activate = identity) {
  return {{name},
          [=](const Inputs& in) -> Tensors {
            return {bias_dropout_add(in[kX], operand_if(stages & kAddsBias, in[kBias]),
                                     operand_if(stages & kAddsResidual, in[kResidual]), kP, stages & kDrops,
                                     in.keyed(BiasDropoutAddOptions().activation(activation)))};
          },
          [=](const Inputs& in, const Tensors&) -> Tensors { return {reference_epilogue(in, stages, activate)}; }};
}

Op norm_row(const char* name, int stages, const std::string& norm, std::optional<at::ScalarType> out_dtype = {}) {
  return {{name},
          [=](const Inputs& in) -> Tensors {
            auto [normed, total] = bias_dropout_add_norm(
                in[kX], operand_if(stages & kAddsBias, in[kBias]), operand_if(stages & kAddsResidual, in[kResidual]),
                in[kNormWeight], operand_if(stages & kAddsNormBias, in[kNormBias]), kP, stages & kDrops,
                in.keyed(BiasDropoutAddNormOptions().norm(norm).eps(kEps).out_dtype(out_dtype)));
            return {normed, total};
          },
          [=](const Inputs& in, const Tensors& got) -> Tensors {
            const at::Tensor total = reference_epilogue(in, stages);
            const at::Tensor stored = total + (got[1] - total).detach();  // The norm sees `total` after rounding.
            const Sizes width = {total.size(-1)};
            const at::Tensor normed = norm == "layer" ? at::layer_norm(stored, width, in[kNormWeight], {}, kEps)
                                                      : at::rms_norm(stored, width, in[kNormWeight], kEps);
            return {stages & kAddsNormBias ? normed + in[kNormBias] : normed, total};
          },
          -1,
          out_dtype};
}

Op lone_norm_row(const char* name, const NormOptions& options, bool scales, bool shifts) {
  return {{name},
          [=](const Inputs& in) -> Tensors {
            return {norm(in[kX], operand_if(scales, in[kNormWeight]), operand_if(shifts, in[kNormBias]),
                         NormOptions(options).eps(kEps))};
          },
          [=](const Inputs& in, const Tensors&) -> Tensors {
            const Sizes width = {in[kX].size(-1)};
            at::Tensor normed = options.norm() == "layer" ? at::layer_norm(in[kX], width, {}, {}, kEps)
                                                          : at::rms_norm(in[kX], width, {}, kEps);
            if (scales) normed = normed * (in[kNormWeight] + options.weight_offset());
            return {shifts ? normed + in[kNormBias] : normed};
          },
          -1,
          options.out_dtype()};
}

std::vector<Op> ops() {
  return {
      dropout_row("dropout", {}),
      dropout_row("dropout_in_place", {}, /*in_place=*/true),
      dropout_row("dropout_shared_by_samples", {0}),
      dropout_row("dropout_shared_along_dim_1", {1}),
      {{"cudnn_dropout"},
       [](const Inputs& in) -> Tensors { return {cudnn_dropout(in[kX], kP)}; },
       // The mask is cuDNN's own, so it is read from the output; modules_test.cpp checks its rate.
       [](const Inputs& in, const Tensors& got) -> Tensors { return {in[kX] * (got[0] != 0) / (1 - kP)}; }},
      bias_row("bias_add_native", -1, "native"),
      bias_row("bias_add_native_dim_0", 0, "native"),
      bias_row("bias_add_auto_dim_1", 1, "auto"),
      bias_row("bias_add_cublas", -1, "cublas"),
      bias_row("bias_add_cublas_dim_0", 0, "cublas"),
      bias_row("bias_add_cublas_dim_1", 1, "cublas"),
      {{"value"},
       [](const Inputs& in) -> Tensors { return {value(in[kX], {3})}; },
       [](const Inputs& in, const Tensors&) -> Tensors { return {at::stack({in[kX], in[kX], in[kX]})}; }},
      epilogue_row("bias_dropout_add", kAll),
      epilogue_row("bias_dropout_add_in_eval", kAll & ~kDrops),
      epilogue_row("bias_dropout_add_without_bias", kAll & ~kAddsBias),
      epilogue_row("bias_dropout_add_without_residual", kAll & ~kAddsResidual),
      epilogue_row("relu", kAll, "relu", [](const at::Tensor& z) { return z.relu(); }),
      epilogue_row("gelu", kAddsBias | kDrops, "gelu", [](const at::Tensor& z) { return at::gelu(z); }),
      epilogue_row("gelu_tanh", kAddsBias, "gelu_tanh", [](const at::Tensor& z) { return at::gelu(z, "tanh"); }),
      epilogue_row("silu", kDrops | kAddsResidual, "silu", at::silu),
      norm_row("layer_norm", kAll, "layer"),
      norm_row("layer_norm_alone", 0, "layer"),
      norm_row("layer_norm_to_bfloat16", kAll, "layer", at::kBFloat16),
      norm_row("rms_norm", kAll & ~kAddsNormBias, "rms"),
      norm_row("rms_norm_in_eval", kAddsResidual | kAddsNormBias, "rms"),
      lone_norm_row("norm", NormOptions(), /*scales=*/true, /*shifts=*/true),
      lone_norm_row("norm_with_offset", NormOptions().norm("rms").weight_offset(1), /*scales=*/true, /*shifts=*/false),
      lone_norm_row("norm_bare_to_half", NormOptions().out_dtype(at::kHalf), /*scales=*/false, /*shifts=*/false),
  };
}

// The comparison

/// Filled on the host, so that only the op's own kernels run on the device.
at::Tensor random_tensor(at::IntArrayRef sizes, const Layout& layout, at::ScalarType dtype, at::Device device) {
  const Sizes strides = layout.strides.empty() ? at::zeros(sizes).strides().vec() : layout.strides;
  int64_t last = layout.offset;
  for (size_t d = 0; d < sizes.size(); ++d) last += std::max<int64_t>(sizes[d] - 1, 0) * strides[d];
  return at::randn({last + 1}).to(dtype).to(device).as_strided(sizes, strides, layout.offset);
}

at::Tensor in_float64(const at::Tensor& tensor) {
  return tensor.detach().cpu().to(at::kDouble, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
}

double epsilon_of(at::ScalarType dtype) {
  return dtype == at::kDouble ? 0x1p-52 : dtype == at::kFloat ? 0x1p-23 : dtype == at::kHalf ? 0x1p-10 : 0x1p-7;
}

/// Allows a rounding to got's dtype, and some dozens in the dtype of the arithmetic.
testing::AssertionResult is_close(const at::Tensor& got, const at::Tensor& want, at::ScalarType arithmetic) {
  if (!got.defined()) return testing::AssertionFailure() << "it is undefined";
  if (got.sizes() != want.sizes()) return testing::AssertionFailure() << c10::str("its shape is ", got.sizes());
  if (got.numel() == 0) return testing::AssertionSuccess();
  const at::Tensor size = want.detach().abs() + 1;
  const at::Tensor allowed = size * epsilon_of(got.scalar_type()) + size.max() * 64 * epsilon_of(arithmetic);
  const at::Tensor excess = (in_float64(got) - want.detach()).abs() / allowed;
  const auto worst = excess.max().item<double>();
  if (worst <= 1) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "element " << excess.argmax().item<int64_t>() << " has " << worst
                                     << " times the allowed error";
}

class EveryOp : public TableTest<Op> {
 protected:
  /// Bit i of `trained` gives operand i a gradient, and bit i of `used` sends one into output i.
  void check(const Case& sample, const Precision& precision, unsigned trained = ~0U, unsigned used = ~0U) {
    SCOPED_TRACE(c10::str(sample.name, " ", at::IntArrayRef(sample.sizes), " in ", precision.x, ", ",
                          precision.residual, " and ", precision.parameters));
    const Sizes features = {sample.sizes[(row.bias_dim + sample.sizes.size()) % sample.sizes.size()]};
    Inputs ours{sample, make_key().to(device), {}}, exact = ours;
    for (int role = 0; role < kOperands; ++role) {
      const auto dtype = role == kX ? precision.x : role == kResidual ? precision.residual : precision.parameters;
      const at::Tensor operand =
          random_tensor(role < kBias ? sample.sizes : features, sample.layouts[role], dtype, device);
      ours.operands.push_back(operand.detach().requires_grad_(trained >> role & 1));
      exact.operands.push_back(in_float64(operand).requires_grad_());
    }

    const Tensors got = row.call(ours);
    Tensors got_in_float64;
    for (const at::Tensor& output : got) got_in_float64.push_back(in_float64(output));
    const Tensors want = row.reference(exact, got_in_float64);
    const bool scale_is_float = row.name == "cudnn_dropout" && device.is_cuda();  // cuDNN takes p as a float.
    const auto arithmetic = precision.x == at::kDouble && !scale_is_float ? at::kDouble : at::kFloat;

    at::Tensor exact_loss = at::zeros({}, at::kDouble);
    Tensors roots, gradients;
    for (size_t i = 0; i < want.size(); ++i) {
      ASSERT_TRUE(is_close(got[i], want[i], arithmetic)) << "output " << i;
      const at::Tensor gradient =
          random_tensor(got[i].sizes(), got[i].sizes() == sample.sizes ? sample.layouts[kGradient] : Layout{},
                        got[i].scalar_type(), device);
      exact_loss = exact_loss + (want[i] * in_float64(gradient)).sum() * static_cast<double>(used >> i & 1);
      if (!(used >> i & 1) || !got[i].requires_grad()) continue;
      roots.push_back(got[i]);
      gradients.push_back(gradient);
    }
    exact_loss.backward();
    if (!roots.empty()) torch::autograd::backward(roots, gradients);

    const auto dtype = exact[kResidual].grad().defined() ? precision.residual : precision.x;
    ASSERT_EQ(got.front().scalar_type(), row.first_dtype.value_or(dtype));
    for (int role = 0; role < kOperands; ++role) {
      const at::Tensor &got_grad = ours.operands[role].grad(), &want_grad = exact.operands[role].grad();
      ASSERT_TRUE(in_float64(ours.operands[role]).equal(exact.operands[role])) << kRoleNames[role] << " has changed";
      if (!(trained >> role & 1) || !want_grad.defined()) continue;
      if (!got_grad.defined() && !want_grad.any().item<bool>()) continue;  // To autograd, undefined means zero.
      ASSERT_TRUE(is_close(got_grad, want_grad, arithmetic)) << "the gradient of " << kRoleNames[role];
    }
  }

  void check_all(const std::vector<Case>& samples, const std::vector<Precision>& precisions) {
    for (const Case& sample : samples) {
      for (const Precision& precision : precisions) ASSERT_NO_FATAL_FAILURE(check(sample, precision));
    }
  }

  /// Gives the samples one precision each, in turn.
  void check_each(const std::vector<Case>& samples, const std::vector<Precision>& precisions) {
    for (size_t i = 0; i < samples.size(); ++i) {
      ASSERT_NO_FATAL_FAILURE(check(samples[i], precisions[i % precisions.size()]));
    }
  }
};

TEST_P(EveryOp, MatchesFloat64OnSmallShapes) {
  check_all({{"one element", {1, 1}},
             {"one column", {37, 1}},
             {"less than a block", {1, 7}},
             {"odd width", {3, 1001}},
             {"whole vectors", {2, 5, 384}},
             {"images", {3, 5, 7, 3}},
             {"no rows", {0, 8}}},
            kUniform);
}

TEST_P(EveryOp, MatchesFloat64OnLongRowsAndOnManyRows) {
  check_each({{"wide", {2, 12288}},
              {"wide", {2, 8200}},
              {"wide", {1, 65537}},
              {"wide", {3, 4096}},
              {"wide", {5, 1600}},
              {"wide", {2, 4099}},
              {"tall", {4301, 3}},
              {"tall", {4301, 16}}},
             kUniform);
}

TEST_P(EveryOp, MatchesFloat64OnRowsTooLongForOneBlocksRegisters) {
  check_all({{"whole vectors", {1, 16392}}}, {kUniform[0], kUniform[1], kUniform[2], kUniform[3], kMixed[0]});
}

TEST_P(EveryOp, MatchesFloat64InEveryLayout) {
  check_all({laid_out("misaligned", {5, 64}, {{}, 1}), laid_out("transposed", {40, 72}, {{1, 40}}),
             laid_out("transposed and odd", {37, 19}, {{1, 37}}),
             laid_out("channels-last", {2, 16, 4, 6}, {{384, 1, 96, 16}}),
             laid_out("channels-last and odd", {2, 3, 5, 7}, {{105, 1, 21, 3}}),
             laid_out("channels-last, every second column", {2, 8, 3, 4}, {{192, 1, 64, 16}}),
             laid_out("padding in every dimension", {2, 2, 2, 2, 2, 3}, {{405, 135, 45, 15, 5, 1}}),
             laid_out("some columns", {6, 32}, {{48, 1}, 8})},
            kUniform);
}

TEST_P(EveryOp, MatchesFloat64WithOneOperandOutOfLine) {
  std::vector<Case> samples;
  const auto add = [&](int role, const char* what, const Layout& layout) {
    samples.emplace_back(Case{c10::str(kRoleNames[role], " is ", what), {9, 64}}).layouts[role] = layout;
  };
  for (int role = 0; role <= kGradient; ++role) add(role, "misaligned", {{}, 1});
  for (const Role role : {kX, kResidual, kGradient}) add(role, "transposed", {{1, 9}});
  for (const Role role : {kBias, kNormWeight, kNormBias}) add(role, "strided", {{3}});
  add(kGradient, "one number", {{0, 0}});
  add(kResidual, "one row", {{0, 1}});
  check_each(samples, kUniform);
}

TEST_P(EveryOp, MatchesFloat64OnAWindowOfALargerTensor) {
  check_all({windowed({"rows", {3, 33}}, {7, 33}, {3, 0}), windowed({"aligned columns", {5, 32}}, {5, 96}, {0, 64}),
             windowed({"columns that split blocks", {5, 32}}, {9, 101}, {2, 43}),
             windowed(laid_out("transposed", {24, 16}, {{1, 24}}), {30, 21}, {5, 3})},
            kUniform);
}

TEST_P(EveryOp, MatchesFloat64InMixedPrecision) {
  check_all({{"whole vectors", {5, 256}}, {"odd width", {5, 67}}, laid_out("transposed", {16, 24}, {{1, 16}})}, kMixed);
}

TEST_P(EveryOp, GivesAnyOneGradientAloneAndTakesOneOnAnyOutput) {
  const Case sample{"whole vectors", {9, 64}};
  for (int role = 0; role < kOperands; ++role) check(sample, kUniform[0], 1U << role);
  for (const unsigned used : {1U, 2U}) check(sample, kUniform[0], ~0U, used);
}

LEANOPS_TEST_TABLE(EveryOp, ops());

// The GEMM

struct Gemm : Named {
  int stages;
  const char* activation = "none";
  Activate activate = identity;
};

std::vector<Gemm> gemms() {
  return {
      {{"bare"}, 0}, {{"biased"}, kAddsBias}, {{"residual"}, kAll}, {{"silu"}, kAddsBias | kDrops, "silu", at::silu}};
}

class EveryGemm : public TableTest<Gemm> {
 protected:
  /// `sample` has the result's shape.
  void check(const Case& sample, int64_t in, const Precision& precision) {
    SCOPED_TRACE(c10::str(sample.name, " in ", precision.x, ", ", precision.residual, " and ", precision.parameters));
    const int64_t rows = sample.sizes[0], out = sample.sizes[1];
    const Tensors ours = {random_tensor({rows, in}, {}, precision.x, device),
                          random_tensor(sample.sizes, {}, precision.residual, device),
                          random_tensor({out}, {}, precision.parameters, device),
                          random_tensor({out, in}, {}, precision.x, device) / std::sqrt(in)};
    Tensors exact;
    for (const at::Tensor& operand : ours) exact.push_back(in_float64(operand.requires_grad_()).requires_grad_());

    const Inputs after_gemm{sample, make_key(), {exact[kX].mm(exact.back().t()), exact[kResidual], exact[kBias]}};
    const at::Tensor want = reference_epilogue(after_gemm, row.stages, row.activate);
    const at::Tensor got = linear(ours[kX], ours.back(), operand_if(row.stages & kAddsBias, ours[kBias]),
                                  operand_if(row.stages & kAddsResidual, ours[kResidual]), kP, row.stages & kDrops,
                                  after_gemm.keyed(LinearOptions().activation(row.activation)));
    ASSERT_EQ(got.scalar_type(), row.stages & kAddsResidual ? precision.residual : precision.x);
    const at::Tensor gradient = random_tensor(sample.sizes, {}, got.scalar_type(), device);
    got.backward(gradient);
    want.backward(in_float64(gradient));

    // The GEMM's output is rounded on the way, so an element's error follows the size of the whole.
    const auto expect_close = [&](const at::Tensor& actual, const at::Tensor& wanted, const char* what) {
      const double epsilon = std::max(epsilon_of(precision.x), epsilon_of(actual.scalar_type()));
      const double allowed = (epsilon < epsilon_of(at::kHalf) ? 16 : 2) * epsilon * wanted.abs().max().item<double>();
      EXPECT_LE((in_float64(actual) - wanted).abs().max().item<double>(), allowed) << what;
    };
    expect_close(got, want, "the result");
    for (size_t i = 0; i < ours.size(); ++i) {
      ASSERT_EQ(ours[i].grad().defined(), exact[i].grad().defined()) << "operand " << i;
      if (exact[i].grad().defined())
        expect_close(ours[i].grad(), exact[i].grad(), i <= kBias ? kRoleNames[i] : "weight");
    }
  }
};

TEST_P(EveryGemm, MatchesFloat64) {
  for (const Precision& precision : {kUniform[0], kUniform[1], kUniform[2], kUniform[3], kMixed[0], kMixed[3]}) {
    check({"whole vectors", {9, 64}}, 24, precision);
    check({"odd widths", {5, 67}}, 7, precision);
    check({"padded widths", {129, 139}}, 133, precision);
    check(windowed({"a window", {5, 32}}, {9, 101}, {2, 43}), 16, precision);
  }
}

LEANOPS_TEST_TABLE(EveryGemm, gemms());

// The mask

/// A way to see which of `count` elements from `first` are kept.
struct MaskSource : Named {
  at::Tensor (*kept)(int64_t first, int64_t count, double p, const at::Tensor& key);
};

template <class Options>
Options window_from(int64_t first, int64_t count, const at::Tensor& key) {
  return Options().key(key).global_size({first + count}).global_offset({first});
}

const MaskSource kMaskSources[] = {
    {{"dropout_mask"},
     [](int64_t first, int64_t count, double p, const at::Tensor& key) {
       return dropout_mask({count}, p, key, DropoutMaskOptions().global_size({first + count}).global_offset({first}));
     }},
    {{"dropout"},
     [](int64_t first, int64_t count, double p, const at::Tensor& key) {
       const at::Tensor ones = at::ones({count}, at::kBFloat16).to(key.device());
       return dropout(ones, p, true, window_from<DropoutOptions>(first, count, key)).cpu() != 0;
     }},
    {{"bias_dropout_add_norm"},
     [](int64_t first, int64_t count, double p, const at::Tensor& key) {
       const at::Tensor ones = at::ones({count}).to(key.device());
       const auto options = window_from<BiasDropoutAddNormOptions>(first, count, key);
       return std::get<1>(bias_dropout_add_norm(ones, {}, {}, ones, {}, p, true, options)).cpu() != 0;
     }},
};

class EveryMask : public TableTest<MaskSource> {
 protected:
  template <class Known>
  at::Tensor kept(const Known& known, int64_t first, int64_t count, double p) const {
    return row.kept(first, count, p, make_key(known.seed, known.offset).to(device)).cpu();
  }
};

TEST_P(EveryMask, DropsTheKnownElements) {
  for (const KnownMask& known : kKnownMasks) {
    const at::Tensor dropped = kept(known, 0, known.size, known.p).logical_not().nonzero();
    EXPECT_EQ(dropped.numel(), known.dropped);
    EXPECT_EQ(dropped.sum().item<int64_t>(), known.sum_of_dropped_indices);
  }
}

TEST_P(EveryMask, SettlesATieOnTheHighHalfByTheLowHalf) {
  for (const KnownDraw& known : kKnownDraws) {
    for (const int64_t first : {known.index / 8 * 8, known.index}) {
      EXPECT_TRUE(kept(known, first, 256, last_p_to_keep(known.draw))[known.index - first].item<bool>());
      EXPECT_FALSE(kept(known, first, 256, first_p_to_drop(known.draw))[known.index - first].item<bool>());
    }
  }
}

LEANOPS_TEST_TABLE(EveryMask, kMaskSources);

#ifdef LEANOPS_WITH_CUDA
/// cuRAND needs a GPU, whichever device makes our mask. Without one this suite has no cases.
using EveryMaskBesideAGpu = EveryMask;

TEST_P(EveryMaskBesideAGpu, EqualsTheOneFromCurand) {
  constexpr int64_t kCount = 20000;
  for (const KnownDraw& known : kKnownDraws) {
    const std::vector<uint32_t> draws = curand_draws(known.seed, known.offset, known.index, kCount);
    ASSERT_EQ(draws[0], known.draw);
    const at::Tensor want = at::tensor(Sizes(draws.begin(), draws.end())) >= std::llround(kP * 0x1p32);
    EXPECT_TRUE(same(kept(known, known.index, kCount, kP), want)) << "from index " << known.index;
  }
}

std::vector<MaskSource> sources_beside_a_gpu() {
  if (reason_to_skip(at::kCUDA)) return {};
  return {std::begin(kMaskSources), std::end(kMaskSources)};
}

LEANOPS_TEST_TABLE(EveryMaskBesideAGpu, sources_beside_a_gpu());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(EveryMaskBesideAGpu);
#endif

}  // namespace
}  // namespace leanops::test
