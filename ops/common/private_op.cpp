#include "ops/common/private_op.h"

#include "ops/common/checks.h"
#include "ops/common/torch_internals.h"

namespace leanops {

std::string qualified_name(const char* schema) {
  const std::string_view text = schema;
  return c10::str("leanops::", text.substr(0, text.find('(')));
}

void check_storage(const char* op, const char* schema, size_t position, const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.numel() == 0) return;
  const size_t needed = internals::bytes_reached(tensor);
  const size_t held = tensor.has_storage() && tensor.storage().data() ? tensor.storage().nbytes() : 0;
  LEANOPS_CHECK_VALUE(needed <= held, op, torch::schema(schema).arguments()[position].name(), " needs ", needed,
                      " bytes, but its storage has ", held, "; was it freed, as offloading and FSDP free parameters?");
}

}  // namespace leanops
