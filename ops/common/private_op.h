#pragma once

// A private op is a pure function of one struct of arguments, `Args`, which has:
//
//   kOp, kSchema    the public op's name, for errors, and the private op's schema
//   fields()        its members, tied in the schema's order
//   Result          what the schema returns
//   check()         refuses any shape, dtype, device or number that a kernel could not take
//   allocate()      the outputs, for every device alike: the Result, or a struct whose `result()` gives that
//   is_empty()      whether there is then nothing to fill in
//   definition()    the op in ATen calls, for devices without a kernel and for derivatives that have none
//
// The struct is made here from what the dispatcher passes, and is checked here, so a kernel trusts what it gets.

#include "ops/common/fields.h"
#include "ops/common/public_op.h"
#include "ops/common/torch_internals.h"

namespace leanops {

/// "leanops::_dropout", from the text of that op's schema.
std::string qualified_name(const char* schema);

/// Refuses a tensor whose storage is too short, as it is once offloading or FSDP has freed a parameter.
void check_storage(const char* op, std::string_view name, const at::Tensor& tensor);

/// Checks the storage of the argument at this position in a schema.
void check_storage(const char* op, const char* schema, size_t position, const at::Tensor& tensor);

/// Whether a call on the tensor goes straight to a kernel of ours, with no tracer, transform, subclass or forward
/// derivative on the way.
bool is_direct(const at::Tensor& tensor);

/// Whether the tensor's values are in its storage. Those of a lazy negation, or of autograd's zero tensor, are not.
inline bool stores_its_values(const at::Tensor& tensor) {
  return !tensor.is_neg() && internals::holder_of_memory(tensor);
}

/// Whether the tensor's memory may be handed to a kernel without going through the dispatcher.
inline bool is_kernel_readable(const at::Tensor& tensor) {
  return is_direct(tensor) && stores_its_values(tensor);
}

template <class Args>
bool all_are_direct(const Args& args) {
  return !any_tensor(args, [](const at::Tensor& tensor) { return !is_direct(tensor); });
}

/// How the dispatcher passes a field.
template <class Field>
struct Passed {
  using Type = std::conditional_t<std::is_trivially_copyable_v<Field>, Field, const Field&>;
  // NOLINTBEGIN(bugprone-return-const-ref-from-parameter): each is used within one expression.
  static Type stored(Type value) { return value; }
  static Type passed(Type field) { return field; }
  // NOLINTEND(bugprone-return-const-ref-from-parameter)
};

template <>
struct Passed<std::vector<c10::SymInt>> {
  using Type = c10::SymIntArrayRef;
  static std::vector<c10::SymInt> stored(Type list) { return list.vec(); }
  static Type passed(Type field) { return field; }
};

template <>
struct Passed<std::optional<std::vector<c10::SymInt>>> {
  using Type = at::OptionalSymIntArrayRef;
  static std::optional<std::vector<c10::SymInt>> stored(const Type& list) {
    return list ? std::optional(list->vec()) : std::nullopt;
  }
  static Type passed(const std::optional<std::vector<c10::SymInt>>& field) { return field ? Type(*field) : Type(); }
};

template <class Args, class Fields = decltype(std::declval<Args&>().fields())>
struct PrivateOp;

template <class Args, class... Fields>
struct PrivateOp<Args, std::tuple<Fields&...>> {
  using Result = typename Args::Result;

  static Result call(const Fields&... fields) {
    static const auto op = find_op<Result(typename Passed<Fields>::Type...)>(qualified_name(Args::kSchema).c_str());
    return op.call(Passed<Fields>::passed(fields)...);
  }

  /// `kBody`, which takes the struct, as the dispatcher calls it.
  template <auto kBody>
  static Result unpacked(typename Passed<Fields>::Type... values) {
    Args args{};
    args.fields() = std::forward_as_tuple(Passed<Fields>::stored(values)...);
    return kBody(args);
  }
};

/// Calls the op through the dispatcher.
template <class Args>
typename Args::Result call(const Args& args) {
  return with_fields(args, PrivateOp<Args>::call);
}

/// Registers `kBody(args)` under `key`, or under the library's own key.
template <class Args, auto kBody>
void register_at(torch::Library& library, std::optional<c10::DispatchKey> key = std::nullopt) {
  constexpr auto kKernel = PrivateOp<Args>::template unpacked<kBody>;
  const std::string name = qualified_name(Args::kSchema);
  key ? library.impl(name.c_str(), *key, TORCH_FN(kKernel)) : library.impl(name.c_str(), TORCH_FN(kKernel));
}

template <class Args, class Outputs>
typename Args::Result result_of(Outputs&& outputs) {
  if constexpr (std::is_same_v<std::decay_t<Outputs>, typename Args::Result>) {
    return std::forward<Outputs>(outputs);
  } else {
    return outputs.result();
  }
}

template <class Args>
typename Args::Result by_shapes(const Args& args) {
  args.check();
  return result_of<Args>(args.allocate());
}

template <class Args>
void check_with_storage(const Args& args) {
  args.check();
  for_each_tensor(args, [](const at::Tensor& tensor, size_t position) {
    check_storage(Args::kOp, Args::kSchema, position, tensor);
  });
}

template <class Args>
typename Args::Result by_definition(const Args& args) {
  check_with_storage(args);
  const internals::WithoutAutocast guard;  // A kernel knows nothing of it either.
  return args.definition();
}

template <class Args>
using OutputsOf = decltype(std::declval<Args>().allocate());

template <class Args, void (*kFill)(const Args&, const OutputsOf<Args>&)>
typename Args::Result by_kernel(const Args& args) {
  check_with_storage(args);
  OutputsOf<Args> outputs = args.allocate();
  if (!args.is_empty()) kFill(args, outputs);
  return result_of<Args>(std::move(outputs));
}

/// Defines the op. On a device that gets no kernel from `implement`, it runs as its definition.
template <class Args>
void define_private(torch::Library& library) {
  library.def(Args::kSchema, {at::Tag::pt2_compliant_tag});
  register_at<Args, by_shapes<Args>>(library, c10::DispatchKey::Meta);
  register_at<Args, by_definition<Args>>(library, c10::DispatchKey::CompositeExplicitAutograd);
}

/// Gives the op a kernel for the library's device. It fills in the outputs, and never sees an empty call.
template <class Args, void (*kFill)(const Args&, const OutputsOf<Args>&)>
void implement(torch::Library& library) {
  register_at<Args, by_kernel<Args, kFill>>(library);
}

}  // namespace leanops
