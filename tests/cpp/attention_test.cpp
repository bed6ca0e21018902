// Attention against ATen in float64. The sanitizers run this, so its sizes end inside tiles and inside vectors.

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <leanops/dropout_mask.h>
#include <leanops/new_key.h>
#include <leanops/scaled_dot_product_attention.h>
#include <leanops/varlen_attention.h>
#include <torch/csrc/autograd/autograd.h>

#include <cmath>

#include "tests/cpp/support.h"

namespace leanops::test {
namespace {

using Tensors = std::vector<at::Tensor>;
using Options = ScaledDotProductAttentionOptions;

constexpr double kP = 0.3, kScale = 0.25;
constexpr int64_t kBatch = 2, kHeads = 2;

struct Sample : Named {
  int64_t queries, keys, width, value_width;
  int64_t key_heads = kHeads;
  bool is_causal = false;
  std::vector<int64_t> bias_shape = {1};
};

std::vector<Sample> samples() {
  return {{{"One"}, 1, 1, 1, 1},
          {{"WholeTiles"}, 192, 128, 16, 16},
          {{"PartTiles"}, 193, 131, 5, 19, kHeads, false, {kHeads, 193, 131}},
          {{"CausalWithMoreKeys"}, 195, 270, 3, 3, kHeads, true, {kBatch, 1, 1, 270}},
          {{"CausalWithMoreQueries"}, 200, 21, 9, 1, kHeads, true, {200, 1}},
          {{"Grouped"}, 7, 9, 33, 8, 1, false, {7, 9}},
          {{"Flash"}, 131, 200, 40, 64, kHeads, false, {kHeads, 131, 200}},
          {{"FlashWideCausalGqa"}, 200, 133, 128, 72, 1, true, {kBatch, 1, 1, 133}}};
}

at::Tensor definition(const Tensors& in, const at::Tensor& kept, bool is_causal) {
  at::Tensor scores = in[0].matmul(in[1].mT()) * kScale + in[3];
  if (is_causal) scores = scores.masked_fill(at::ones(scores.sizes(), at::kBool).triu(1), -INFINITY);
  return (scores.softmax(-1) * kept / (1 - kP)).matmul(in[2]);
}

Tensors with_gradients(const at::Tensor& output, const Tensors& inputs, const at::Tensor& upstream) {
  Tensors results = torch::autograd::grad({output}, inputs, {upstream.to(output.options())});
  results.push_back(output);
  return results;
}

/// Tensor cores round the weights on the way, so their error is bounded over the whole rather than for each element.
bool is_near(const at::Tensor& actual, const at::Tensor& exact, double tolerance, const Tensors& inputs) {
  const at::Tensor wide = actual.to(at::kCPU, at::kDouble);
  const bool is_flash =
      actual.is_cuda() && actual.itemsize() == 2 && (inputs[0].size(-1) | inputs[2].size(-1)) % 8 == 0;
  if (!is_flash) return wide.allclose(exact, tolerance, tolerance);
  // The gradient of a bias that is the same everywhere is 0, a sum of as many errors as the query has elements.
  const double size = exact.numel() == 1 ? std::sqrt(inputs[0].numel()) : exact.norm().item<double>();
  return (wide - exact).norm().item<double>() <= tolerance * size;
}

using Attention = TableTest<Sample>;

TEST_P(Attention, MatchesItsDefinitionInEachDtype) {
  const at::Tensor key = new_key();
  const at::Tensor kept = dropout_mask({kBatch, kHeads, row.queries, row.keys}, kP, key);
  for (const auto& [dtype, tolerance] :
       {std::pair{at::kDouble, 1e-11}, {at::kFloat, 1e-4}, {at::kHalf, 1e-3}, {at::kBFloat16, 8e-3}}) {
    Tensors inputs, wide;
    for (const auto& shape : {std::vector{kBatch, kHeads, row.queries, row.width},
                              {kBatch, row.key_heads, row.keys, row.width},
                              {kBatch, row.key_heads, row.keys, row.value_width},
                              row.bias_shape}) {
      inputs.push_back(at::randn(shape).to(device, dtype).requires_grad_());
      wide.push_back(inputs.back().detach().to(at::kCPU, at::kDouble).requires_grad_());
    }
    const at::Tensor upstream = at::randn({kBatch, kHeads, row.queries, row.value_width}).to(dtype);
    const at::Tensor output =
        leanops::scaled_dot_product_attention(inputs[0], inputs[1], inputs[2], inputs[3], kP, row.is_causal,
                                              Options().scale(kScale).enable_gqa(true).dropout_key(key));
    const Tensors actual = with_gradients(output, inputs, upstream);
    const Tensors expected = with_gradients(definition(wide, kept, row.is_causal), wide, upstream);
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_TRUE(is_near(actual[i], expected[i], tolerance, inputs)) << "result " << i << " in " << dtype;
    }
  }
}

TEST_P(Attention, MatchesItsDefinitionUnderABoolMaskOrNone) {
  const at::Tensor key = new_key();
  const at::Tensor kept = dropout_mask({kBatch, kHeads, row.queries, row.keys}, kP, key);
  for (const int64_t seen_keys : {row.keys, (row.keys + 2) / 3}) {
    const at::Tensor bias = at::zeros({row.queries, row.keys}, at::kDouble);
    bias.slice(1, seen_keys).fill_(-INFINITY);
    Tensors inputs, wide;
    for (const auto& [length, width] :
         {std::pair{row.queries, row.width}, {row.keys, row.width}, {row.keys, row.value_width}}) {
      inputs.push_back(at::randn({kBatch, kHeads, length, width}).to(device, at::kBFloat16).requires_grad_());
      wide.push_back(inputs.back().detach().to(at::kCPU, at::kDouble).requires_grad_());
    }
    const at::Tensor upstream = at::randn({kBatch, kHeads, row.queries, row.value_width}).to(at::kBFloat16);
    const at::Tensor output = leanops::scaled_dot_product_attention(
        inputs[0], inputs[1], inputs[2], seen_keys < row.keys ? bias.eq(0).to(device) : at::Tensor(), kP, row.is_causal,
        Options().scale(kScale).dropout_key(key));
    const Tensors actual = with_gradients(output, inputs, upstream);
    const Tensors expected =
        with_gradients(definition({wide[0], wide[1], wide[2], bias}, kept, row.is_causal), wide, upstream);
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_TRUE(is_near(actual[i], expected[i], 8e-3, inputs))
          << "result " << i << " with " << seen_keys << " keys seen";
    }
  }
}

TEST_P(Attention, PackedSequencesEachMatchTheDefinition) {
  const at::Tensor key = new_key();
  const at::Tensor kept = dropout_mask({kBatch, kHeads, row.queries, row.keys}, kP, key);
  // The first sequence is the shorter, so the second starts inside a tile of packed rows.
  const std::vector queries{(row.queries + 2) / 3, row.queries}, keys{(row.keys + 1) / 2, row.keys};
  const auto offsets_of = [&](const std::vector<int64_t>& lengths) {
    return at::tensor(std::vector<int64_t>{0, lengths[0], lengths[0] + lengths[1]}).to(device, at::kInt);
  };
  Tensors inputs, wide, outputs;
  for (const auto& shape : {std::vector{queries[0] + queries[1], kHeads, row.width},
                            {keys[0] + keys[1], row.key_heads, row.width},
                            {keys[0] + keys[1], row.key_heads, row.value_width}}) {
    inputs.push_back(at::randn(shape).to(device, at::kBFloat16).requires_grad_());
    wide.push_back(inputs.back().detach().to(at::kCPU, at::kDouble).requires_grad_());
  }
  const int64_t left = row.is_causal ? -1 : 150;  // Every query still sees a key.
  for (int64_t b = 0; b < kBatch; ++b) {
    const auto own = [b](const at::Tensor& x, at::IntArrayRef lengths) {
      return x.split_with_sizes(lengths)[b].transpose(0, 1);
    };
    const at::Tensor too_early = at::ones({queries[b], keys[b]}, at::kBool).tril(left < 0 ? -row.queries : -left - 1);
    const at::Tensor bias = at::zeros(too_early.sizes(), at::kDouble).masked_fill(too_early, -INFINITY);
    outputs.push_back(definition({own(wide[0], queries), own(wide[1], keys), own(wide[2], keys), bias},
                                 kept[b].slice(1, 0, queries[b]).slice(2, 0, keys[b]), row.is_causal));
  }
  const at::Tensor exact = at::cat(outputs, 1).transpose(0, 1), upstream = at::randn(exact.sizes()).to(at::kBFloat16);
  const at::Tensor output =
      varlen_attention(inputs[0], inputs[1], inputs[2], offsets_of(queries), offsets_of(keys), row.queries, row.keys,
                       kP, row.is_causal, VarlenAttentionOptions().window({left, -1}).scale(kScale).dropout_key(key));
  const Tensors actual = with_gradients(output, inputs, upstream), expected = with_gradients(exact, wide, upstream);
  for (size_t i = 0; i < actual.size(); ++i)
    EXPECT_TRUE(is_near(actual[i], expected[i], 8e-3, inputs)) << "result " << i;
}

TEST_P(Attention, AWindowDropsWhatTheWholeDrops) {
  const at::Tensor query = at::randn({kBatch, kHeads, row.queries, row.width}, device);
  const at::Tensor memory = at::randn({kBatch, kHeads, row.keys, row.width}, device);
  const auto attend = [&](int64_t first, const Options& options) {
    const at::Tensor own = memory.slice(0, first);
    return leanops::scaled_dot_product_attention(query.slice(0, first), own, own, {}, kP, row.is_causal, options);
  };
  const Options whole = Options().dropout_key(new_key());
  const Options window =
      Options(whole).global_size({kBatch, kHeads, row.queries, row.keys}).global_offset({1, 0, 0, 0});
  EXPECT_TRUE(attend(1, window).allclose(attend(0, whole).slice(0, 1), 1e-5, 1e-5));
}

LEANOPS_TEST_TABLE(Attention, samples());

using AttentionOfManyHeads = TableTest<Sample>;

// On a GPU the whole has its mask made by a kernel of its own, and one row of the batch does not.
TEST_P(AttentionOfManyHeads, GivesARowOfTheBatchWhatItsWindowGets) {
  const int64_t batch = device.is_cuda() ? 128 : 2;
  const Options whole = Options().dropout_key(new_key());
  Tensors inputs, last_rows;
  for (const int64_t length : {row.queries, row.keys, row.keys}) {
    inputs.push_back(at::randn({batch, kHeads, length, row.width}).to(device, at::kBFloat16).requires_grad_());
    last_rows.push_back(inputs.back().detach().slice(0, -1).requires_grad_());
  }
  const at::Tensor upstream = at::randn_like(inputs[0]);
  const auto step = [&](const Tensors& in, const Options& options) {
    const at::Tensor output =
        leanops::scaled_dot_product_attention(in[0], in[1], in[2], {}, kP, row.is_causal, options);
    return with_gradients(output, in, upstream.slice(0, -output.size(0)));
  };
  const Tensors all = step(inputs, whole);
  const Tensors last =
      step(last_rows,
           Options(whole).global_size({batch, kHeads, row.queries, row.keys}).global_offset({batch - 1, 0, 0, 0}));
  for (size_t i = 0; i < all.size(); ++i) EXPECT_TRUE(all[i].slice(0, -1).equal(last[i])) << "result " << i;
}

LEANOPS_TEST_TABLE(AttentionOfManyHeads,
                   (std::vector<Sample>{{{"Full"}, 131, 200, 16, 16}, {{"Causal"}, 200, 133, 72, 72, kHeads, true}}));

TEST(AttentionErrors, AnUndefinedOperandIsNamed) {
  const at::Tensor x = at::ones({2, 3});
  EXPECT_TRUE(refuses<c10::ValueError>([&] { leanops::scaled_dot_product_attention({}, x, x); }, "query is an undef"));
  EXPECT_TRUE(refuses<c10::ValueError>([&] { leanops::scaled_dot_product_attention(x, x, {}); }, "value is an undef"));
}

}  // namespace
}  // namespace leanops::test
