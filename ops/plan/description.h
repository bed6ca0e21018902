#pragma once

// Fills a struct that has `fields()` from the flat tuple by which Python describes it.

#include <ATen/core/ivalue.h>

#include "ops/common/checks.h"
#include "ops/common/fields.h"
#include "ops/plan/saving.h"
#include "ops/plan/steps.h"

namespace leanops::ops::plan {

template <class Field>
void read_field(const c10::IValue& given, Field& field) {
  if constexpr (std::is_same_v<Field, In> || std::is_same_v<Field, Out> || std::is_same_v<Field, Number>) {
    field = {given.toInt()};
  } else if constexpr (std::is_same_v<Field, Activation>) {
    field = checked_activation("plan", given.toStringView());
  } else if constexpr (std::is_same_v<Field, at::ScalarType>) {
    field = checked_dtype("plan", "dtype", given.toInt());
  } else if constexpr (std::is_same_v<Field, std::optional<double>>) {
    if (!given.isNone()) field = given.toScalar().toDouble();
  } else {
    field = given.toScalar().to<Field>();
  }
}

template <class Each>
void read_field(const c10::IValue& given, List<Each>& list) {
  for (const c10::IValue& entry : given.toTupleRef().elements()) read_field(entry, list.emplace_back());
}

inline Saving checked_saving(int64_t code) {
  constexpr auto kLast = static_cast<int64_t>(Saving::kAsOneLast);
  LEANOPS_CHECK_VALUE(code >= 0 && code <= kLast, "plan", "saving must be from 0 to ", kLast, ", but got ", code);
  return static_cast<Saving>(code);
}

template <class Described>
Described described(c10::ArrayRef<c10::IValue> given) {
  Described result{};
  constexpr size_t kCount = std::tuple_size_v<decltype(result.fields())>;
  LEANOPS_CHECK_VALUE(given.size() == kCount, "plan", "a description must have ", kCount, " fields, but got ",
                      given.size());
  for_each_field(result, [&](auto& field, size_t position) { read_field(given[position], field); });
  return result;
}

}  // namespace leanops::ops::plan
