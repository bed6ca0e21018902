#pragma once

// An empty tensor that owns an object, since tensors are what an autograd context can hold.

#include "ops/common/torch_internals.h"

namespace leanops::ops::plan {

template <class Owned>
void delete_owned(void* owned) {
  delete static_cast<Owned*>(owned);  // NOLINT(cppcoreguidelines-owning-memory)
}

/// Its shape is [0, width].
template <class Owned>
at::Tensor handle_of(std::unique_ptr<Owned> owned, int64_t width = 1) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), 0,
                       at::DataPtr(nullptr, owned.release(), delete_owned<Owned>, at::kCPU));
  return internals::tensor_on(std::move(storage), at::kByte, 0, {0, width}, {width, 1});
}

template <class Owned>
const Owned& owned_by(const at::Tensor& handle) {
  const auto* owned = handle.storage().data_ptr().cast_context<Owned>(delete_owned<Owned>);
  TORCH_CHECK(owned != nullptr, "leanops: a plan's backward was given a copy of its handle");
  return *owned;
}

}  // namespace leanops::ops::plan
