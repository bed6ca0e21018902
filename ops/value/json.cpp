#include "ops/value/json.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <torch/library.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <vector>

#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/value/args.h"

namespace leanops {
namespace {

using Json = nlohmann::json;
using Shape = std::vector<int64_t>;

constexpr const char* kReader = "nn.Value.from_json";
constexpr const char* kWriterSchema = "_value_to_json(Tensor data, bool frozen) -> str";
constexpr const char* kWriter = "nn.Value.to_json";
constexpr int kFormat = 1;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Quotes the user's JSON in an error, briefly and in ASCII.
std::string describe(const Json& json) {
  if (json.is_array()) return c10::str("a list of length ", json.size());
  if (json.is_object()) return "an object";
  constexpr size_t kLongest = 40;
  const std::string text = json.dump(-1, ' ', /*ensure_ascii=*/true);
  return text.size() <= kLongest ? text : text.substr(0, kLongest) + "...";
}

/// What `json` stands for, if it is one of the lower-case `names` in any letter case.
template <class T>
std::optional<T> find_name(const std::map<std::string, T>& names, const Json& json) {
  if (!json.is_string()) return std::nullopt;
  std::string name = json.get<std::string>();
  std::transform(name.begin(), name.end(), name.begin(), [](unsigned char c) { return std::tolower(c); });
  const auto found = names.find(name);
  return found == names.end() ? std::nullopt : std::optional(found->second);
}

Json parse(const std::string& text) {
  // The parser would take a NUL for the end of the text.
  LEANOPS_CHECK_VALUE(text.find('\0') == std::string::npos, kReader,
                      "text must be UTF-8, but has a NUL byte; was it saved as UTF-16?");
  std::set<std::string> keys;
  const auto check = [&keys](int depth, Json::parse_event_t event, const Json& parsed) {
    // Of two equal keys the parser would keep the last, without a word.
    if (event == Json::parse_event_t::key && depth == 1) {
      LEANOPS_CHECK_VALUE(keys.insert(parsed.get<std::string>()).second, kReader, "the key ", describe(parsed),
                          " appears twice");
    }
    // Refused at once, since the parser takes quadratic time over a list of objects.
    LEANOPS_CHECK_VALUE(event != Json::parse_event_t::object_start || depth == 0, kReader,
                        "text must be one JSON object with no others inside it, but has a nested object");
    return true;
  };
  try {
    return Json::parse(text, check);
  } catch (const Json::exception& error) {
    // Leave out the error's id, and the bytes last read, which need not be UTF-8.
    const std::string_view what = error.what();
    const std::string_view cause = what.substr(0, what.find("; last read"));
    // Python's json.dumps writes NaN, Infinity and -Infinity bare. To the parser the last is a bad number.
    const bool bare_word = cause.find("invalid literal") != std::string_view::npos ||
                           cause.find("expected digit after '-'") != std::string_view::npos;
    C10_THROW_ERROR(
        ValueError,
        c10::str("leanops.", kReader, ": text is not valid JSON: ", cause.substr(cause.find("] ") + 2),
                 bare_word
                     ? R"( (words need double quotes: for NaN, Infinity and -Infinity write "nan", "inf" and "-inf"))"
                     : ""));
  }
}

void check_format_and_keys(const Json& json) {
  LEANOPS_CHECK_VALUE(json.is_object(), kReader, R"(text must be an object such as {"value": [1, 2]}, but got )",
                      describe(json));
  if (const auto format = json.find("format"); format != json.end()) {
    LEANOPS_CHECK_VALUE(!format->is_number() || format->get<double>() <= kFormat, kReader, "format is ",
                        describe(*format), ", but this leanops reads up to ", kFormat, "; upgrade leanops");
    LEANOPS_CHECK_VALUE(*format == kFormat, kReader, "format must be ", kFormat, ", but got ", describe(*format));
  }
  static const std::set<std::string> known = {"format", "value", "shape", "precision", "frozen"};
  for (const auto& entry : json.items()) {
    LEANOPS_CHECK_VALUE(known.count(entry.key()), kReader, "the key ", describe(entry.key()),
                        " is unknown; the keys are format, value, shape, precision and frozen");
  }
  LEANOPS_CHECK_VALUE(json.contains("value"), kReader, R"(the key "value" is missing)");
}

at::ScalarType read_precision(const Json& json) {
  static const std::map<std::string, at::ScalarType> names = {
      {"float32", at::kFloat}, {"float64", at::kDouble}, {"float16", at::kHalf}, {"bfloat16", at::kBFloat16},
      {"float", at::kFloat},   {"double", at::kDouble},  {"half", at::kHalf}};
  const auto dtype = find_name(names, json);
  LEANOPS_CHECK_VALUE(dtype, kReader,
                      "precision must be float32, float64, float16, bfloat16, Float, Double or Half, but got ",
                      describe(json));
  return *dtype;
}

bool read_frozen(const Json& json) {
  LEANOPS_CHECK_VALUE(json.is_boolean(), kReader, "frozen must be true or false, but got ", describe(json));
  return json.get<bool>();
}

/// The numbers of a nested list in row-major order, and the shape that its nesting gives.
class NestedList {
 public:
  explicit NestedList(const Json& json) {
    for (const Json* first = &json; first->is_array(); first = &first->front()) {
      LEANOPS_CHECK_VALUE(shape.size() < ops::value::kMaxDims, kReader, "value is nested more than ",
                          ops::value::kMaxDims, " deep");
      shape.push_back(static_cast<int64_t>(first->size()));
      if (first->empty()) break;
    }
    append(json);
  }

  Shape shape;
  std::vector<double> numbers;

 private:
  void append(const Json& json) {  // NOLINT(misc-no-recursion): no deeper than kMaxDims
    if (index_.size() == shape.size()) {
      numbers.push_back(read_number(json));
      return;
    }
    const auto length = static_cast<size_t>(shape[index_.size()]);
    LEANOPS_CHECK_VALUE(json.is_array() && json.size() == length, kReader, "value is ragged: ", position(),
                        " must be a list of length ", length, ", but got ", describe(json));
    index_.push_back(0);
    for (const Json& element : json) {
      append(element);
      ++index_.back();
    }
    index_.pop_back();
  }

  double read_number(const Json& json) const {
    // Only "-0" parses to a zero that is signed.
    if (json.type() == Json::value_t::number_integer && json == 0) return -0.0;
    if (json.is_number()) return json.get<double>();
    static const std::map<std::string, double> names = {{"inf", kInfinity},
                                                        {"infinity", kInfinity},
                                                        {"-inf", -kInfinity},
                                                        {"-infinity", -kInfinity},
                                                        {"nan", std::numeric_limits<double>::quiet_NaN()}};
    const auto number = find_name(names, json);
    LEANOPS_CHECK_VALUE(number, kReader, json.is_array() ? "value is ragged: " : "", position(),
                        R"( must be a number, "inf", "-inf" or "nan", but got )", describe(json));
    return *number;
  }

  std::string position() const {
    std::string text = "value";
    for (const int64_t index : index_) text += c10::str("[", index, "]");
    return text;
  }

  Shape index_;
};

Shape read_shape(const Json& json, const NestedList& list) {
  LEANOPS_CHECK_VALUE(json.is_array() && json.size() <= ops::value::kMaxDims, kReader,
                      "shape must be a list of at most ", ops::value::kMaxDims, " sizes, but got ", describe(json));
  // Below 2^53 a double holds every size, and every stride of an empty tensor, exactly.
  constexpr double kMaxExtent = 0x1p53;
  Shape shape;
  double extent = 1;
  for (const Json& entry : json) {
    const double size = entry.is_number() ? entry.get<double>() : -1;
    LEANOPS_CHECK_VALUE(size >= 0 && size == std::floor(size), kReader, "shape[", shape.size(),
                        "] must be a whole number that is not negative, but got ", describe(entry));
    extent *= std::max(size, 1.0);
    LEANOPS_CHECK_VALUE(extent < kMaxExtent, kReader, "shape is too large: its sizes multiply to 2^53 or more");
    shape.push_back(static_cast<int64_t>(size));
  }
  LEANOPS_CHECK_VALUE(list.shape.size() <= 1 || list.shape == shape, kReader, "shape is ", at::IntArrayRef(shape),
                      ", but the nested lists of value have shape ", at::IntArrayRef(list.shape));
  const int64_t count = c10::multiply_integers(shape);
  LEANOPS_CHECK_VALUE(count == static_cast<int64_t>(list.numbers.size()), kReader, "shape ", at::IntArrayRef(shape),
                      " holds ", count, " numbers, but value has ", list.numbers.size());
  return shape;
}

at::Tensor round_to(at::ScalarType dtype, const std::vector<double>& numbers) {
  const at::Tensor exact = at::empty({static_cast<int64_t>(numbers.size())}, at::kDouble);
  std::copy(numbers.begin(), numbers.end(), exact.mutable_data_ptr<double>());
  at::Tensor rounded = exact.to(dtype);
  const at::Tensor overflows = rounded.isinf().logical_and(exact.isfinite()).nonzero();
  if (overflows.numel() > 0) {
    const auto first = overflows[0].item<int64_t>();
    LEANOPS_CHECK_VALUE(false, kReader, "element ", first, " of value, ", describe(numbers[first]),
                        ", is too large for precision ", dtype_name(dtype));
  }
  return rounded;
}

std::string write_number(double number) {
  if (std::isnan(number)) return R"("nan")";
  if (std::isinf(number)) return number > 0 ? R"("inf")" : R"("-inf")";
  return Json(number).dump();
}

}  // namespace

std::string value_to_json(const at::Tensor& data, bool frozen) {
  check_floating(kWriter, "value", data);
  LEANOPS_CHECK_VALUE(!data.is_meta(), kWriter, "value is on the meta device, so it has no numbers");
  LEANOPS_CHECK_VALUE(data.sizes().size() <= ops::value::kMaxDims, kWriter, "value may have ", ops::value::kMaxDims,
                      " dimensions, but has ", data.dim());
  check_storage(kWriter, kWriterSchema, 0, data);
  // A double holds every number of the other three dtypes, so reading one back rounds nothing.
  const at::Tensor exact = at::empty(data.sizes(), at::kDouble).copy_(data.detach());
  std::string numbers;
  for (const double number : c10::ArrayRef(exact.const_data_ptr<double>(), exact.numel())) {
    numbers += (numbers.empty() ? "" : ", ") + write_number(number);
  }
  std::string sizes;
  for (const int64_t size : data.sizes()) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  return c10::str(R"({"format": )", kFormat, R"(, "value": [)", numbers, R"(], "shape": [)", sizes,
                  R"(], "precision": ")", dtype_name(data.scalar_type()), R"(", "frozen": )", frozen ? "true" : "false",
                  "}");
}

std::tuple<at::Tensor, bool> value_from_json(const std::string& text) {
  const Json json = parse(text);
  check_format_and_keys(json);
  const at::ScalarType dtype = json.contains("precision") ? read_precision(json["precision"]) : at::kFloat;
  const bool frozen = !json.contains("frozen") || read_frozen(json["frozen"]);
  const NestedList list(json["value"]);
  const Shape shape = json.contains("shape") ? read_shape(json["shape"], list) : list.shape;
  return {round_to(dtype, list.numbers).view(shape), frozen};
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  library.def(kWriterSchema, TORCH_FN(value_to_json));
  library.def("_value_from_json(str text) -> (Tensor, bool)", TORCH_FN(value_from_json));
}

}  // namespace leanops
