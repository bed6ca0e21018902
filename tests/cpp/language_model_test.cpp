// The nodes of a language model's step that have no private op, against ATen in float64. The sanitizers run this.

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/tensor.h>
#include <leanops/cross_entropy.h>
#include <leanops/dropout_mask.h>
#include <leanops/linear.h>
#include <leanops/linear_cross_entropy.h>
#include <leanops/lora_linear.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/custom_class.h>

#include <functional>

#include "tests/cpp/support.h"

namespace leanops::test {
namespace {

using Tensors = std::vector<at::Tensor>;
using Shapes = std::vector<std::vector<int64_t>>;

constexpr double kP = 0.3, kEps = 0.05, kScale = 0.5;
constexpr int64_t kLength = 7, kHeads = 3, kNoSlot = -1;

struct Step : Named {
  Shapes shapes;
  std::function<at::Tensor(const Tensors&)> ours, reference;
};

c10::IValue tuple_of(std::vector<c10::IValue> entries) {
  return c10::ivalue::Tuple::create(std::move(entries));
}

/// Runs a plan of one step, described as in python/leanops/_plans.py, since the library exports no other way to build
/// one. The inputs have the first slots, and the results the next.
Tensors run_plan(std::vector<c10::IValue> step, const Tensors& inputs, size_t result_count) {
  c10::List<bool> are_inputs;
  std::vector<int64_t> outputs;
  for (size_t slot = 0; slot < inputs.size() + result_count; ++slot) {
    are_inputs.push_back(slot < inputs.size());
    if (slot >= inputs.size()) outputs.push_back(static_cast<int64_t>(slot));
  }
  step.insert(step.end(), outputs.begin(), outputs.end());
  const c10::ClassTypePtr type = torch::getCustomClass("__torch__.torch.classes.leanops._Plan");
  const c10::IValue plan = c10::ivalue::Object::create(c10::StrongTypePtr(nullptr, type), /*numSlots=*/1);
  type->getMethod("__init__")({plan, are_inputs, tuple_of({tuple_of(std::move(step))}), outputs});
  return type->getMethod("run")({plan, inputs, /*numbers=*/std::vector<int64_t>(), /*saving=*/0}).toTensorVector();
}

Step adapter(int64_t rank, int64_t in, int64_t out) {
  constexpr int64_t kRows = 67;
  const auto key = [] { return at::tensor({42, 7}, at::kLong); };
  const Shapes shapes{{kRows, in}, {out, in}, {out}, {rank, in}, {out, rank}};
  return {Named{c10::str("adapter_of_rank_", rank)}, shapes,
          [=](const Tensors& t) {
            return lora_linear(t[0], t[1], t[2], t[3], t[4], kScale, kP, true, LoraLinearOptions().key(key()));
          },
          [=](const Tensors& t) {
            const at::Tensor dropped = t[0] * dropout_mask({kRows, in}, kP, key()) / (1 - kP);
            return t[0].mm(t[1].t()) + t[2] + kScale * dropped.mm(t[3].t()).mm(t[4].t());
          }};
}

/// Halves, which every dtype holds.
at::Tensor cos_or_sin(int64_t period, int64_t width, const at::Tensor& like) {
  return (at::arange(kLength * width).remainder(period) - 1).div(2).view({kLength, width}).to(like.options());
}

at::Tensor normed_and_rotated(const at::Tensor& heads, const at::Tensor& weight) {
  const int64_t width = heads.size(-1);
  const at::Tensor x = at::rms_norm(heads, {width}, weight, kEps);
  const Tensors halves = x.chunk(2, -1);
  return x * cos_or_sin(3, width, x) + at::cat({-halves[1], halves[0]}, -1) * cos_or_sin(5, width, x);
}

Step normed_rotary(int64_t width) {
  const Shapes shapes{{2, kHeads, kLength, width}, {2, 1, kLength, width}, {width}, {width}};
  return {
      Named{c10::str("normed_rotary_of_width_", width)}, shapes,
      [=](const Tensors& t) {
        const at::Tensor cos = cos_or_sin(3, width, t[0]), sin = cos_or_sin(5, width, t[0]);
        return at::cat(run_plan({"rope", 0, 1, 2, 3, false, 4, 5, kEps, 0.0}, {t[0], t[1], cos, sin, t[2], t[3]}, 2),
                       1);
      },
      [](const Tensors& t) { return at::cat({normed_and_rotated(t[0], t[2]), normed_and_rotated(t[1], t[3])}, 1); }};
}

Step normed_attention() {
  constexpr int64_t kWidth = 32;
  const Shapes shapes{{2, kLength, (kHeads + 2) * kWidth}, {kWidth}, {kWidth}};
  return {Named{"normed_attention"}, shapes,
          [=](const Tensors& t) {
            const at::Tensor cos = cos_or_sin(3, kWidth, t[0]), sin = cos_or_sin(5, kWidth, t[0]);
            const c10::IValue none, whole = tuple_of({});
            std::vector<c10::IValue> step{"fused_qkv_attention", 0, kHeads, /*key_heads=*/1, /*batch_first=*/true};
            step.insert(step.end(), {1, 2, false, 3, 4, kEps, 0.0});                         // RoPE
            step.insert(step.end(), {kNoSlot, kNoSlot});                                     // masks
            step.insert(step.end(), {0.0, kNoSlot, false, whole, whole, /*rows=*/kNoSlot});  // dropout
            step.insert(step.end(), {/*is_causal=*/1, /*scale=*/none, /*fill=*/none, /*is_decomposed=*/false});
            step.insert(step.end(), {kNoSlot, kNoSlot, kNoSlot, kNoSlot, /*max_q=*/0, /*max_k=*/0});  // no sequences
            return run_plan(step, {t[0], cos, sin, t[1], t[2]}, 1)[0];
          },
          [=](const Tensors& t) {
            const Tensors parts = t[0].unflatten(-1, {-1, kWidth}).transpose(1, 2).split_with_sizes({kHeads, 1, 1}, 1);
            const at::Tensor query = normed_and_rotated(parts[0], t[1]), key = normed_and_rotated(parts[1], t[2]);
            const at::Tensor heads =
                at::scaled_dot_product_attention(query, key.expand_as(query), parts[2].expand_as(query), {}, 0, true);
            return heads.transpose(1, 2).flatten(2);
          }};
}

Step odd_head() {
  constexpr int64_t kRows = 128, kClasses = 1027;
  const auto target = [=](const at::Tensor& like) { return at::arange(kClasses - kRows, kClasses).to(like.device()); };
  const Shapes shapes{{kRows, 8}, {kClasses, 8}};
  return {Named{"odd_head"}, shapes,
          [=](const Tensors& t) { return cross_entropy(leanops::linear(t[0], t[1]), target(t[0])); },
          [=](const Tensors& t) { return at::cross_entropy_loss(t[0].mm(t[1].t()), target(t[0])); }};
}

Step capped_head() {
  constexpr int64_t kRows = 2200, kClasses = 131;
  constexpr double kScale = 2, kCap = 3;
  const auto target = [=](const at::Tensor& like) { return at::arange(kRows).remainder(kClasses).to(like.device()); };
  const auto options = LinearCrossEntropyOptions().ignore_index(0).scale(kScale).softcap(kCap);
  const Shapes shapes{{kRows, 8}, {kClasses, 8}, {kClasses}};
  return {Named{"capped_head"}, shapes,
          [=](const Tensors& t) { return linear_cross_entropy(t[0], t[1], target(t[0]), t[2], options); },
          [=](const Tensors& t) {
            const at::Tensor logits = t[0].mm(t[1].t()).add(t[2]).mul(kScale / kCap).tanh().mul(kCap);
            return at::cross_entropy_loss(logits, target(t[0]), {}, at::Reduction::Mean, /*ignore_index=*/0);
          }};
}

std::vector<Step> steps() {
  return {adapter(4, 24, 40), adapter(16, 264, 72), adapter(40, 72, 136), normed_rotary(16), normed_rotary(128),
          normed_rotary(512), normed_attention(),   odd_head(),           capped_head()};
}

/// The result, and then the gradient of each input.
Tensors results(const std::function<at::Tensor(const Tensors&)>& function, const Tensors& values,
                at::TensorOptions options) {
  Tensors inputs;
  for (const at::Tensor& value : values) inputs.push_back(value.to(options, false, /*copy=*/true).requires_grad_());
  const at::Tensor y = function(inputs);
  const at::Tensor upstream = at::arange(1, y.numel() + 1).sin().to(at::kBFloat16).view(y.sizes()).to(y.options());
  Tensors all = torch::autograd::grad({y}, inputs, {upstream});
  all.insert(all.begin(), y.detach());
  return all;
}

using EveryStep = TableTest<Step>;

TEST_P(EveryStep, MatchesFloat64) {
  Tensors values;
  for (const auto& shape : row.shapes) values.push_back(at::randn(shape).div(2).to(at::kBFloat16));
  const Tensors exact = results(row.reference, values, at::kDouble);
  for (const auto& [dtype, tolerance] : {std::pair{at::kFloat, 1e-5}, {at::kBFloat16, 1e-2}}) {
    const Tensors ours = results(row.ours, values, at::TensorOptions(dtype).device(device));
    for (size_t i = 0; i < exact.size(); ++i) {
      const at::Tensor error = (ours[i].cpu() - exact[i]).norm() / exact[i].norm();
      EXPECT_LT(error.item<double>(), tolerance) << "result " << i << " in " << dtype;
    }
  }
}

LEANOPS_TEST_TABLE(EveryStep, steps());

}  // namespace
}  // namespace leanops::test
