#pragma once

// A public op checks its arguments, draws a key, and calls a private op. Saved models name only public ops.

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace leanops {

/// Looks an op up by its qualified name. Keep the result in a static: the lookup takes a lock.
template <class Signature>
c10::TypedOperatorHandle<Signature> find_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

/// Defines a public op as a function of other ops. torch.func must see those, so it gets the same function.
template <class Function>
void define_composite(torch::Library& library, c10::FunctionSchema schema, Function function,
                      const std::vector<at::Tag>& tags = {at::Tag::pt2_compliant_tag}) {
  const std::string name = schema.name();
  library.def(std::move(schema), tags);
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, Function(function)));
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::FuncTorchDynamicLayerFrontMode, Function(function)));
}

/// Defines a private op that takes no tensor, by which Python asks about a rule of ours. Dispatch modes do not see it.
template <class Function>
void define_query(torch::Library& library, const char* schema, Function function) {
  c10::FunctionSchema parsed = torch::schema(schema);
  const std::string name = parsed.name();
  define_composite(library, std::move(parsed), function, {});
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Python, Function(function)));
}

/// The schema of an op that TorchScript may neither merge with its twin nor fold into a constant.
inline c10::FunctionSchema unmergeable(const char* schema) {
  return torch::schema(schema, c10::AliasAnalysisKind::CONSERVATIVE);
}

/// Defines a public op that may draw a key, so that no graph pass merges two calls or folds one into a constant.
template <class Function>
void define_random(torch::Library& library, const std::string& schema, Function function) {
  define_composite(library, unmergeable(schema.c_str()), function,
                   {at::Tag::pt2_compliant_tag, at::Tag::nondeterministic_seeded});
}

}  // namespace leanops
