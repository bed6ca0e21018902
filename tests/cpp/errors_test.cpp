// Bad calls get the documented error, and change nothing.

#include <ATen/ops/ones.h>
#include <leanops/bias_add.h>
#include <leanops/bias_dropout_add.h>
#include <leanops/bias_dropout_add_norm.h>
#include <leanops/cross_entropy.h>
#include <leanops/cudnn_dropout.h>
#include <leanops/dropout.h>
#include <leanops/dropout_mask.h>
#include <leanops/gated.h>
#include <leanops/linear.h>
#include <leanops/lora_linear.h>
#include <leanops/new_key.h>
#include <leanops/norm.h>
#include <leanops/rotary.h>
#include <leanops/value.h>

#include <cmath>

#include "tests/cpp/support.h"

namespace leanops::test {
namespace {

using X = const at::Tensor&;  // [3, 4] of ones

struct BadCall : Named {
  void (*call)(X x);
  const char* message;
  bool is_type_error = false;
};

const BadCall kBadCalls[] = {
    {{"p_above_one"}, [](X x) { dropout_(x, 1.5); }, "leanops.dropout_: p must be between 0 and 1, but got 1.5"},
    {{"p_nan_in_eval"}, [](X x) { dropout(x, NAN, false); }, "leanops.dropout: p must be"},
    {{"cudnn_p_below_zero"}, [](X x) { cudnn_dropout(x, -0.1); }, "leanops.cudnn_dropout: p must be"},
    {{"integer_x"}, [](X x) { dropout(x.to(at::kInt)); }, "leanops.dropout: x must be float32", true},
    {{"undefined_x"}, [](X) { dropout({}); }, "leanops.dropout: x is an undefined tensor"},
    {{"in_place_on_repeated_elements"}, [](X x) { dropout_(x.expand({2, 3, 4})); }, "elements of x share memory"},
    {{"float_key"},
     [](X x) { dropout_mask({2}, 0.1, x[0].slice(0, 2)); },
     "leanops.dropout_mask: key must be int64",
     true},
    {{"long_key"},
     [](X x) { dropout(x, 0.1, true, DropoutOptions().key(x[0].to(at::kLong))); },
     "leanops.dropout: key must have shape [2], but got [4]"},
    {{"window_outside"},
     [](X x) { dropout_(x, 0.1, true, DropoutOptions().global_size({3, 6}).global_offset({0, 3})); },
     "lies outside global_size [3, 6] along dim 1"},
    {{"shared_dim_out_of_range"},
     [](X x) { dropout(x, 0.1, true, DropoutOptions().shared_dims({2})); },
     "leanops.dropout: shared_dims entry 2 is out of range"},
    {{"bias_of_wrong_length"}, [](X x) { bias_add(x, x[0], 0); }, "leanops.bias_add: bias has 4 elements, but x has 3"},
    {{"bias_on_another_device"}, [](X x) { bias_add(x, x[0].to(at::kMeta)); }, "leanops.bias_add: bias is on meta"},
    {{"unknown_backend"},
     [](X x) { bias_add(x, x[0], -1, BiasAddOptions().backend("blas")); },
     R"(backend must be one of "auto", "native", "cublas", but got "blas")"},
    {{"negative_batch"}, [](X x) { value(x, {-1}); }, "leanops.value: batch_shape"},
    {{"residual_of_wrong_shape"},
     [](X x) { bias_dropout_add(x, {}, x.t(), 0.1); },
     "leanops.bias_dropout_add: residual is [4, 3], but x is [3, 4]"},
    {{"unknown_activation"},
     [](X x) { bias_dropout_add(x, {}, {}, 0.1, true, BiasDropoutAddOptions().activation("tanh")); },
     R"(activation must be one of "none", "relu", "gelu", "gelu_tanh", "silu")"},
    {{"norm_weight_of_wrong_length"},
     [](X x) { bias_dropout_add_norm(x, {}, {}, x.t()[0], {}, 0.1); },
     "leanops.bias_dropout_add_norm: norm_weight has 3 elements"},
    {{"unknown_norm"},
     [](X x) { bias_dropout_add_norm(x, {}, {}, x[0], {}, 0.1, true, BiasDropoutAddNormOptions().norm("batch")); },
     R"(norm must be one of "layer", "rms")"},
    {{"weight_of_wrong_width"},
     [](X x) { linear(x, x.t(), {}, {}, 0.1); },
     "leanops.linear: weight must be [out, 4] for x of shape [3, 4], but got [4, 3]"},
    {{"undefined_weight"}, [](X x) { linear(x, {}); }, "leanops.linear: weight is an undefined tensor"},
    {{"weight_of_another_dtype"},
     [](X x) { linear(x, x.to(at::kHalf), {}, {}, 0.1); },
     "leanops.linear: weight must be float32",
     true},
    {{"residual_of_the_inputs_shape"}, [](X x) { linear(x, x, {}, x, 0.1); }, "leanops.linear: residual is [3, 4]"},
    {{"up_of_another_rank"},
     [](X x) { lora_linear(x, x, {}, x, x, 2.0, 0.1); },
     "leanops.lora_linear: up must be [out, rank], which is [3, 3], but got [3, 4]"},
    {{"norm_of_undefined_x"}, [](X) { norm({}); }, "leanops.norm: x is an undefined tensor"},
    {{"offset_without_a_weight"},
     [](X x) { norm(x, {}, {}, NormOptions().weight_offset(1)); },
     "leanops.norm: weight_offset"},
    {{"up_of_another_shape"}, [](X x) { gated(x, x.t(), 0.1); }, "leanops.gated: up is [4, 3], but gate is [3, 4]"},
    {{"cos_and_sin_of_odd_width"},
     [](X x) { rotary(x, x, x.slice(1, 1), x.slice(1, 1), RotaryOptions().interleaved(true)); },
     "leanops.rotary: cos must have an even number of channels"},
    {{"unknown_reduction"},
     [](X x) { cross_entropy(x, x.t()[0].to(at::kLong), CrossEntropyOptions().reduction("max")); },
     R"(leanops.cross_entropy: reduction must be one of "none", "mean", "sum")"},
    {{"state_of_wrong_size"},
     [](X x) { CudnnDropoutState(1).set_state(x[0].cpu().to(at::kByte)); },
     "leanops.CudnnDropoutState"},
};

using EveryBadCall = TableTest<BadCall>;

TEST_P(EveryBadCall, IsRefusedByNameAndChangesNothing) {
  const at::Tensor ones = at::ones({3, 4}), x = ones.clone().to(device);
  const auto next_keys = [&] { return std::pair(new_key(at::kCPU), new_key(device)); };
  const auto [cpu_key, device_key] = next_keys();
  at::manual_seed(0);

  const auto call = [&] { row.call(x); };
  EXPECT_TRUE(row.is_type_error ? refuses<c10::TypeError>(call, row.message)
                                : refuses<c10::ValueError>(call, row.message));
  EXPECT_TRUE(same(x, ones));
  const auto keys = next_keys();
  EXPECT_TRUE(same(keys.first, cpu_key) && same(keys.second, device_key));
}

LEANOPS_TEST_TABLE(EveryBadCall, kBadCalls);

}  // namespace
}  // namespace leanops::test
