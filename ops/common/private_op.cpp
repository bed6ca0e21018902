#include "ops/common/private_op.h"

#include "ops/common/checks.h"
#include "ops/common/torch_internals.h"

namespace leanops {

std::string qualified_name(const char* schema) {
  const std::string_view text = schema;
  return c10::str("leanops::", text.substr(0, text.find('(')));
}

void check_storage(const char* op, const char* schema, size_t position, const at::Tensor& tensor) {
  const at::Tensor* holder = internals::holder_of_memory(tensor);
  if (!holder || holder->numel() == 0) return;
  const size_t needed = internals::bytes_reached(*holder);
  const size_t held = holder->storage().data() ? holder->storage().nbytes() : 0;
  LEANOPS_CHECK_VALUE(needed <= held, op, torch::schema(schema).arguments()[position].name(), " needs ", needed,
                      " bytes, but its storage has ", held, "; was it freed, as offloading and FSDP free parameters?");
}

}  // namespace leanops
