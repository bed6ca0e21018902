#include "ops/backend.h"

#include <array>

namespace leanops {
namespace {

std::array<const Backend*, c10::COMPILE_TIME_MAX_DEVICE_TYPES> backends{};

}  // namespace

BackendRegistration::BackendRegistration(at::DeviceType type, const Backend& backend) {
  backends[static_cast<size_t>(type)] = &backend;
}

const Backend* backend_of(at::Device device) {
  return backends[static_cast<size_t>(device.type())];
}

const Backend* backend_for(const at::Tensor& tensor) {
  return tensor.is_meta() || tensor.numel() == 0 ? nullptr : backend_of(tensor.device());
}

}  // namespace leanops
