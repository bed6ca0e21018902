// A graph can hand a private op anything, so each must refuse what its kernel could not take. The sanitizers run this.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>
#include <leanops/cudnn_dropout_state.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <random>
#include <set>

#include "tests/cpp/support.h"

namespace leanops::test {
namespace {

using Sizes = std::vector<int64_t>;
using Values = std::vector<c10::IValue>;
/// By the names in the schema. One that is left out is None.
using Arguments = std::map<std::string, c10::IValue>;

constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();

const std::set<std::string> kLeftOut = {
    "_real_spans",                 // is ATen's calls on the masks
    "_packing",                    // reads one small tensor, which it checks
    "_draw_key",                   // reads only the device of its one argument
    "_forbid_memory",              // reads no element of its tensor
    "_value_from_json",            // takes only text
    "_value_to_json",              // takes a tensor of any shape
    "_largest_joined_weight",      // takes no tensor
    "_normed_rotary_supports",     // takes no tensor
    "_attention_kernel",           // takes no tensor
    "_has_flash_attention",        // takes no tensor
    "_cross_entropy_for_convert",  // a composite, with the checks of the public op
};

c10::OperatorHandle find(const std::string& op) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(("leanops::" + op).c_str(), "");
}

Values call(const std::string& op, Arguments arguments) {
  const c10::OperatorHandle handle = find(op);
  Values stack;
  for (const c10::Argument& argument : handle.schema().arguments()) stack.push_back(arguments[argument.name()]);
  handle.callBoxed(stack);
  return stack;
}

// Valid calls

at::Tensor normal(at::Device device, at::IntArrayRef size) {
  return at::randn(size).to(device);
}

at::Tensor key_on(at::Device device) {
  return at::ones({2}, at::kLong).to(device);
}

/// `more` wins where both have a name.
Arguments with(Arguments arguments, Arguments more) {
  more.merge(arguments);
  return more;
}

/// What the ops on rows share. Each op takes the names that it knows.
Arguments rows(at::Device device) {
  Arguments arguments{{"key", key_on(device)},
                      {"p", 0.3},
                      {"index_map", Sizes{105, 21, 1, 0}},
                      {"size", Sizes{3, 5, 21}},
                      {"dim", 2},
                      {"cublas", false},
                      {"activation", 2},
                      {"centred", true},
                      {"eps", 1e-5},
                      {"weight_offset", 0.5},
                      {"out_dtype_id", at::kFloat},
                      {"rstd_mean", normal(device, {2, 15})}};
  for (const char* name : {"x", "residual", "total", "grad", "grad_normed", "grad_total"}) {
    arguments[name] = normal(device, {3, 5, 21});
  }
  for (const char* name : {"bias", "weight", "norm_weight", "norm_bias"}) arguments[name] = normal(device, {21});
  for (const char* name :
       {"x_dtype", "bias_dtype", "weight_dtype", "residual_dtype", "norm_weight_dtype", "norm_bias_dtype"}) {
    arguments[name] = at::kFloat;
  }
  return arguments;
}

Arguments rows_by_cublas(at::Device device) {
  return with(rows(device), {{"cublas", true}});
}

Arguments rows_with_a_copy(at::Device device) {
  return with(rows(device),
              {{"copy_dtype_id", at::kBFloat16}, {"grad_copy", normal(device, {3, 5, 21}).to(at::kBFloat16)}});
}

Arguments packed_rows(at::Device device) {
  const auto table = [&](at::IntArrayRef size) { return at::ones(size, at::kInt).to(device); };
  return with(
      rows(device),
      {{"mask_rows", table({15})}, {"rows", table({1, 7})}, {"inverse", table({3, 5})}, {"checks_gradient", false}});
}

Arguments four_bits(at::Device device) {
  return {{"packed", at::ones({53}, at::kByte).to(device)},
          {"levels", normal(device, {16})},
          {"scales", at::ones({4}, at::kByte).to(device)},
          {"scale_levels", normal(device, {256})},
          {"group_scales", normal(device, {1})},
          {"scale_offset", normal(device, {})},
          {"size", Sizes{5, 21}},
          {"block_size", 32},
          {"dtype_id", at::kBFloat16}};
}

Arguments gated(at::Device device) {
  return with(rows(device), {{"gate", normal(device, {3, 5, 21})},
                             {"up", normal(device, {3, 5, 21})},
                             {"x", normal(device, {3, 5, 42})},
                             {"gate_first", true},
                             {"gate_dtype", at::kFloat},
                             {"up_dtype", at::kFloat}});
}

template <int64_t kRotaryDim>
Arguments rotary(at::Device device) {
  return {{"query", normal(device, {3, 4, 5, 64})},
          {"key", normal(device, {3, 7, 5, 64})},
          {"cos", normal(device, {3, 1, 5, kRotaryDim})},
          {"sin", normal(device, {3, 1, 5, kRotaryDim})},
          {"interleaved", false},
          {"transposed", false}};
}

Arguments loss(at::Device device) {
  return {{"logits", normal(device, {3, 5, 302}).slice(-1, 1)},
          {"target", at::zeros({3, 5}, at::kLong).to(device)},
          {"ignore_index", -100},
          {"reduction", 0},
          {"label_smoothing", 0.1},
          {"scale", 0.5},
          {"softcap", 4.0},
          {"grad", normal(device, {3, 5})},
          {"softmax_stats", normal(device, {31})}};
}

Arguments linear_loss(at::Device device) {
  return with(loss(device), {{"x", normal(device, {3, 5, 21})},
                             {"weight", normal(device, {7, 21})},
                             {"bias", normal(device, {7})},
                             {"counted_rows", at::arange(15).to(device)},
                             {"for_x", true},
                             {"for_weight", true},
                             {"for_bias", true},
                             {"wide_weight", true}});
}

Arguments value(at::Device device) {
  return {{"data", normal(device, {5})}, {"batch_shape", Sizes{3, 4}}, {"dtype_id", at::kHalf}};
}

template <at::ScalarType kDtype, bool kPadded>
Arguments attention(at::Device device) {
  const auto heads = [&](int64_t rows, int64_t columns) { return normal(device, {3, 4, rows, columns}).to(kDtype); };
  Arguments arguments{{"query", heads(5, 64)},
                      {"key", heads(7, 64)},
                      {"value", heads(7, 64)},
                      {"attn_mask", heads(5, 7)},
                      {"dropout_key", key_on(device)},
                      {"p", 0.3},
                      {"index_map", Sizes{140, 35, 7, 1, 0}},
                      {"is_causal", false},
                      {"is_decomposed", false},
                      {"scale", 0.5},
                      {"grad", heads(5, 64)}};
  if (kPadded) arguments["padding"] = heads(5, 7).gt(-1);
  for (const char* name : {"query_dtype", "key_dtype", "value_dtype", "mask_dtype"}) arguments[name] = kDtype;
  const Values results = call("_scaled_dot_product_attention", arguments);
  return with(arguments, {{"output", results[0]}, {"logsumexp", results[1]}});
}

/// Four heads of width 16, batch first.
template <at::ScalarType kDtype>
Arguments packed_attention(at::Device device) {
  const at::Tensor packed = normal(device, {3, 5, 192}).to(kDtype);
  const std::vector<at::Tensor> parts = packed.view({3, 5, 12, 16}).transpose(1, 2).split(4, 1);
  const Arguments arguments{{"query", parts[0]},
                            {"key", parts[1]},
                            {"value", parts[2]},
                            {"packed", packed},
                            {"attn_mask", normal(device, {3, 4, 5, 5}).to(kDtype)},
                            {"padding", normal(device, {3, 4, 5, 5}).gt(-1)},
                            {"dropout_key", key_on(device)},
                            {"p", 0.3},
                            {"index_map", Sizes{100, 25, 5, 1, 0}},
                            {"is_causal", false},
                            {"is_decomposed", false},
                            {"scale", 0.5},
                            {"heads", 4},
                            {"key_heads", 4},
                            {"batch_first", true},
                            {"mask_dtype", kDtype},
                            {"grad", normal(device, {3, 5, 64}).to(kDtype)}};
  const Values results = call("_scaled_dot_product_attention", arguments);
  return with(arguments, {{"output", results[0].toTensor().transpose(1, 2).flatten(2)}, {"logsumexp", results[1]}});
}

Arguments cudnn(at::Device device) {
  Arguments arguments = with(rows(device), {{"seed", at::ones({}, at::kLong)},
                                            {"state", c10::make_intrusive<CudnnDropoutState>(1)},
                                            {"stride", Sizes{105, 21, 1}},
                                            {"mask", key_on(device)}});
  if (device.is_cuda()) arguments["mask"] = call("_cudnn_dropout_with_seed", arguments)[1];
  return arguments;
}

struct Sample : Named {
  const char* op;
  Arguments (*arguments)(at::Device);
  /// How the labels start of those changes that can leave the call valid.
  std::vector<std::string> free;
  bool needs_cuda = false;
};

std::vector<Sample> samples() {
  const std::vector<std::string> any_x{"x shape", "x precision", "x device"};
  const std::vector<std::string> dropout{"x shape dim", "x precision", "x device meta"};
  const std::vector<std::string> bias_add{"x shape dim 0", "x shape dim 1", "x precision", "bias precision"};
  const std::vector<std::string> bias_add_backward{"grad shape", "grad precision", "grad device"};
  const std::vector<std::string> norm{"x precision",         "bias precision",   "bias missing",
                                      "residual precision",  "residual missing", "norm_weight precision",
                                      "norm_bias precision", "norm_bias missing"};
  const std::vector<std::string> forward{"value shape dim 3", "attn_mask missing", "padding missing"};
  const std::vector<std::string> backward{"output missing", "padding missing"};
  const std::vector<std::string> any_heads{"query shape dim 1", "key shape dim 1", "query precision",
                                           "key precision",     "cos precision",   "sin precision"};
  const std::vector<std::string> any_rows{"bias missing", "counted_rows missing", "counted_rows shape emptied",
                                          "counted_rows shape dim 0 shorter"};
  const char *attend = "_scaled_dot_product_attention", *attend_backward = "_scaled_dot_product_attention_backward";
  return {
      {{"dropout"}, "_dropout", rows, dropout},
      {{"dropout_in_place"}, "_dropout_", rows, dropout},
      {{"dropout_mask"}, "_dropout_mask", rows, {"key shape rank more", "key device"}},
      {{"dropout_packed"},
       "_dropout",
       packed_rows,
       {"x shape dim 2", "x precision", "mask_rows missing", "mask_rows dtype int32"}},
      {{"take_rows"},
       "_take_rows",
       packed_rows,
       {"x shape dim 2", "x precision", "x dtype", "rows shape dim", "rows dtype int32", "inverse dtype int32"}},
      {{"dequantize_4bit"}, "_dequantize_4bit", four_bits, {"group_scales shape rank less"}},
      {{"bias_add"}, "_bias_add", rows, bias_add},
      {{"bias_add_cublas"}, "_bias_add", rows_by_cublas, bias_add},
      {{"bias_add_backward"}, "_bias_add_backward", rows, bias_add_backward},
      {{"bias_add_cublas_backward"}, "_bias_add_backward", rows_by_cublas, bias_add_backward},
      {{"fused"},
       "_bias_dropout_add",
       rows,
       {"x precision", "bias precision", "bias missing", "residual precision", "residual missing"}},
      {{"fused_backward"},
       "_bias_dropout_add_backward",
       rows,
       {"grad precision", "x precision", "bias precision", "bias missing"}},
      {{"norm"}, "_bias_dropout_add_norm", rows, norm},
      {{"norm_with_copy"}, "_bias_dropout_add_norm_with_copy", rows_with_a_copy, norm},
      {{"norm_with_copy_backward"},
       "_bias_dropout_add_norm_backward",
       rows_with_a_copy,
       {"grad_copy precision half", "grad_copy missing", "grad_total precision half", "grad_total missing",
        "total precision half", "norm_weight precision half", "rstd_mean precision double",
        "rstd_mean shape dim 0 shorter"}},
      {{"norm_backward"},
       "_bias_dropout_add_norm_backward",
       rows,
       {"grad_normed precision half", "grad_total precision half", "grad_total missing", "total precision half",
        "norm_weight precision half", "rstd_mean precision double", "rstd_mean shape dim 0 shorter"}},
      {{"lone_norm"},
       "_norm",
       rows,
       {"x shape dim 0", "x shape dim 1", "x shape rank", "x precision", "weight precision", "bias precision",
        "bias missing"}},
      {{"lone_norm_backward"},
       "_norm_backward",
       rows,
       {"grad precision half", "x precision half", "weight precision half", "rstd_mean precision double",
        "rstd_mean shape dim 0 shorter"}},
      {{"gated"}, "_gated", gated, {"gate precision", "up precision"}},
      {{"gated_backward"}, "_gated_backward", gated, {"grad precision", "gate precision", "up precision"}},
      {{"gated_halves_backward"}, "_gated_halves_backward", gated, {"grad precision", "x precision"}},
      {{"rotary"}, "_rotary", rotary<32>, any_heads},
      {{"rotary_odd"}, "_rotary", rotary<22>, any_heads},
      {{"cross_entropy"}, "_cross_entropy", loss, {"logits precision", "logits shape dim 2"}},
      {{"cross_entropy_backward"}, "_cross_entropy_backward", loss, {"logits precision half", "logits shape dim 2"}},
      {{"linear_cross_entropy"}, "_linear_cross_entropy", linear_loss, any_rows},
      {{"linear_cross_entropy_with_gradients"}, "_linear_cross_entropy_with_gradients", linear_loss, any_rows},
      {{"value"}, "_value", value, {"data shape", "data precision", "data device"}},
      {{"attention"}, attend, attention<at::kFloat, false>, forward},
      {{"attention_padded"}, attend, attention<at::kBFloat16, true>, forward},
      {{"attention_backward"}, attend_backward, attention<at::kFloat, false>, backward},
      {{"attention_padded_backward"}, attend_backward, attention<at::kBFloat16, true>, backward},
      {{"packed_attention_backward"}, "_packed_attention_backward", packed_attention<at::kBFloat16>, backward},
      {{"cudnn_replay"}, "_cudnn_dropout_replay", cudnn, {"x shape dim 0", "x precision"}},
      {{"cudnn_with_seed"}, "_cudnn_dropout_with_seed", cudnn, any_x, true},
      {{"cudnn_with_state"}, "_cudnn_dropout_with_state", cudnn, any_x, true},
  };
}

// Changes to one argument

struct Change {
  std::string argument, label;
  c10::IValue value;
};

/// Class 0 is a target at any width, and a bad target would stop a GPU.
at::Tensor resized(const at::Tensor& tensor, at::IntArrayRef size) {
  return tensor.scalar_type() == at::kLong ? at::zeros(size, tensor.options()) : at::ones(size, tensor.options());
}

/// The same shape over memory that really is this short.
at::Tensor with_storage_of(const at::Tensor& tensor, size_t bytes) {
  at::Tensor copy = tensor.clone();
  copy.storage().set_data_ptr_noswap(copy.storage().allocator()->allocate(bytes));
  copy.storage().set_nbytes(bytes);
  return copy;
}

std::map<std::string, c10::IValue> tensor_changes(const at::Tensor& tensor, bool is_optional) {
  Sizes more = tensor.sizes().vec();
  more.insert(more.begin(), 2);
  std::map<std::string, c10::IValue> changes{
      {"dtype int32", tensor.to(at::kInt)},
      {"dtype complex", tensor.to(at::kComplexFloat)},
      {"precision half", tensor.to(at::kHalf)},
      {"precision double", tensor.to(at::kDouble)},
      {"device meta", tensor.to(at::kMeta)},
      {"storage freed", with_storage_of(tensor, 0)},
      {"storage short", with_storage_of(tensor, tensor.nbytes() - 1)},
      {"shape rank more", resized(tensor, more)},
      {"shape emptied", resized(tensor, {0})},
  };
  if (is_optional) changes["missing"] = {};
  // A key on the CPU works with any device.
  if (tensor.is_cuda() && tensor.scalar_type() != at::kLong) changes["device cpu"] = tensor.cpu();
  if (tensor.dim() > 0) changes["shape rank less"] = resized(tensor, tensor.sizes().slice(1));
  // Room to spare in cuDNN's reserve space is no mismatch, and how much it needs is for cuDNN to say.
  if (tensor.scalar_type() == at::kByte) {
    changes.erase("shape emptied");
    return changes;
  }
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    for (const int step : {-1, 1}) {
      Sizes size = tensor.sizes().vec();
      size[dim] += step;
      changes[c10::str("shape dim ", dim, step < 0 ? " shorter" : " longer")] = resized(tensor, size);
    }
  }
  return changes;
}

Values bad_lists(const Sizes& good) {
  Values lists{Sizes(good.size() + 1, 1), Sizes(good.begin() + 1, good.end()), Sizes(good.size(), kHuge)};
  for (size_t position = 0; position < good.size(); ++position) {
    Sizes list = good;
    list[position] = -1;
    lists.emplace_back(list);
  }
  return lists;
}

/// For an argument that is no tensor.
Values bad_values(const c10::Argument& argument, const c10::IValue& good) {
  const std::string& name = argument.name();
  if (good.isBool() || name == "scale" || name == "state" || name == "ignore_index") return {};
  if (name == "p" || name == "label_smoothing") return {-0.1, 1.5, std::nan("")};
  if (name == "eps" || name == "softcap") return {-1.0, HUGE_VAL, std::nan("")};
  if (name == "weight_offset") return {HUGE_VAL, std::nan("")};
  if (name == "heads" || name == "key_heads") return {-1, 0, 5, kHuge};
  if (name == "block_size") return {-1, 0, 4, 48, kHuge};
  if (name == "dim") return {-1, 3, kHuge};
  // The last would pass if it were downcast before it was checked.
  if (name == "activation" || name == "reduction") return {-1, 99, 256 + good.toInt()};
  if (name.find("dtype_id") != std::string::npos) return {-1, at::kLong, at::kComplexFloat, 99, 256 + good.toInt()};
  if (name.find("dtype") != std::string::npos) return {-1, at::kLong, at::kComplexFloat, 99};
  if (name == "batch_shape") return {Sizes{3, -1}, Sizes(64, 1)};
  if (name == "index_map" || name == "size" || name == "stride") return bad_lists(good.toIntVector());
  ADD_FAILURE() << "bad_values knows no argument named " << name;
  return {};
}

/// Values that may or may not suit the other arguments.
Values other_values(const c10::Argument& argument, const c10::IValue& good) {
  const std::string& name = argument.name();
  Values values;
  if (good.isBool()) values = {!good.toBool()};
  if (good.isDouble()) values = {0.0, 1.0};
  if (good.isInt()) values = {0, 1, 4, at::kHalf, at::kDouble, at::kBFloat16};
  if (good.isIntList()) {
    const size_t length = good.toIntVector().size();
    values = {Sizes{}, Sizes(length, 0), Sizes(length, 1), Sizes(length, name == "index_map" ? kHuge / 256 : 3)};
  }
  if (good.isTensor() && good.toTensor().dim() > 0) {
    const at::Tensor& tensor = good.toTensor();
    values = {tensor.transpose(0, -1).contiguous().transpose(0, -1), tensor.narrow(-1, 0, 1).clone().expand_as(tensor),
              resized(tensor, Sizes(tensor.dim(), 1)), resized(tensor, {})};
  }
  if (argument.type()->cast<c10::OptionalType>()) values.emplace_back();
  return values;
}

class EveryPrivateOp : public TableTest<Sample> {
 protected:
  void SetUp() override {
    TableTest::SetUp();
    valid = row.arguments(device);
  }

  std::vector<Change> mismatches() const {
    std::vector<Change> changes;
    for (const c10::Argument& argument : schema) {
      const std::string& name = argument.name();
      const auto given = valid.find(name);
      if (given == valid.end()) continue;
      if (given->second.isTensor()) {
        const bool is_optional = argument.type()->cast<c10::OptionalType>() != nullptr;
        for (const auto& [label, value] : tensor_changes(given->second.toTensor(), is_optional)) {
          changes.push_back({name, c10::str(name, " ", label), value});
        }
      } else {
        for (const c10::IValue& value : bad_values(argument, given->second)) {
          changes.push_back({name, c10::str(name, " = ", value), value});
        }
      }
    }
    return changes;
  }

  /// The error's message, or nothing if the call succeeded.
  std::string refusal_of(const Arguments& arguments) const {
    try {
      call(row.op, arguments);
    } catch (const c10::Error& error) {
      return error.msg();
    }
    return "";
  }

  const std::vector<c10::Argument> schema = find(row.op).schema().arguments();
  Arguments valid;
};

TEST_P(EveryPrivateOp, RefusesEachMismatchByName) {
  ASSERT_EQ(refusal_of(valid), "");
  for (const Change& change : mismatches()) {
    const std::string refusal = refusal_of(with(valid, {{change.argument, change.value}}));
    const auto covers = [&](const std::string& start) { return change.label.rfind(start, 0) == 0; };
    if (std::any_of(row.free.begin(), row.free.end(), covers)) continue;
    EXPECT_EQ(refusal.rfind("leanops.", 0), 0) << change.label << ": " << (refusal.empty() ? "accepted" : refusal);
  }
}

/// Gives one length another value wherever it occurs, which mostly keeps a call valid.
void change_length(Arguments& arguments, int64_t from, int64_t to) {
  for (auto& [name, value] : arguments) {
    if (!value.isTensor()) continue;
    Sizes size = value.toTensor().sizes().vec();
    std::replace(size.begin(), size.end(), from, to);
    if (value.toTensor().sizes() != size) value = resized(value.toTensor(), size);
  }
}

TEST_P(EveryPrivateOp, RunsOrRefusesWhateverChangesTogether) {
  std::vector<Change> bad = mismatches(), other;
  for (const c10::Argument& argument : schema) {
    for (const c10::IValue& value : other_values(argument, valid[argument.name()])) {
      other.push_back({argument.name(), "", value});
    }
  }
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  const auto pick = [&](const auto& choices) { return choices[random() % choices.size()]; };
  constexpr int kCalls = 400;
  int ran = 0;
  for (int iteration = 0; iteration < kCalls; ++iteration) {
    Arguments arguments = valid;
    for (int count = 0; count < 1 + iteration % 4; ++count) {
      const Change change = pick(random() % 4 == 0 ? bad : other);
      arguments[change.argument] = change.value;
    }
    if (random() % 2 == 0) {
      const int64_t from = pick(Sizes{3, 4, 5, 7, 21, 64});
      change_length(arguments, from, pick(Sizes{0, 1, 2, 33}));
    }
    ran += refusal_of(arguments).empty();
  }
  // Otherwise it tried only the checks, or only the kernel.
  EXPECT_GT(ran, 0);
  EXPECT_LT(ran, kCalls);
}

std::vector<EveryPrivateOp::ParamType> samples_on_their_devices() {
  std::vector<EveryPrivateOp::ParamType> cases;
  for (const Sample& sample : samples()) {
    for (const at::DeviceType device : usable_devices()) {
      if (!sample.needs_cuda || device == at::kCUDA) cases.emplace_back(sample, device);
    }
  }
  return cases;
}

INSTANTIATE_TEST_SUITE_P(, EveryPrivateOp, testing::ValuesIn(samples_on_their_devices()), name_of_case<Sample>);

TEST(PrivateOps, EachHasASample) {
  std::set<std::string> known = kLeftOut;
  for (const Sample& sample : samples()) known.insert(sample.op);
  const std::string_view prefix = "leanops::";
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    if (op.name.rfind(c10::str(prefix, "_"), 0) != 0) continue;
    EXPECT_TRUE(known.count(op.name.substr(prefix.size()))) << op.name << " needs a row in samples()";
  }
}

}  // namespace
}  // namespace leanops::test
