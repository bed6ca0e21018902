#include "ops/common/private_op.h"

#include "ops/common/checks.h"
#include "ops/common/keys.h"
#include "ops/common/torch_internals.h"

namespace leanops {
namespace {

/// `name()` is slow, and is asked only for the error.
template <class Name>
void check_bytes(const char* op, const Name& name, const at::Tensor& tensor) {
  const at::Tensor* holder = internals::holder_of_memory(tensor);
  if (!holder || holder->numel() == 0) return;
  const size_t needed = internals::bytes_reached(*holder);
  const size_t available = holder->storage().data() ? holder->storage().nbytes() : 0;
  LEANOPS_CHECK_VALUE(needed <= available, op, name(), " needs ", needed, " bytes, but its storage has ", available,
                      "; was it freed, as offloading and FSDP free parameters?");
}

}  // namespace

std::string qualified_name(const char* schema) {
  const std::string_view text = schema;
  return c10::str("leanops::", text.substr(0, text.find('(')));
}

void check_storage(const char* op, std::string_view name, const at::Tensor& tensor) {
  check_bytes(op, [&] { return name; }, tensor);
}

void check_storage(const char* op, const char* schema, size_t position, const at::Tensor& tensor) {
  check_bytes(op, [&] { return std::string(torch::schema(schema).arguments()[position].name()); }, tensor);
}

bool is_direct(const at::Tensor& tensor) {
  return reaches_kernel(tensor) && !internals::has_tangent(tensor);
}

}  // namespace leanops
