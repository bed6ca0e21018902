#pragma once

// AOTInductor's runtime (torch 2.11) garbles two kinds of argument to a custom op, and raises no error. It passes None
// for an empty list, so a traced call gives none. It turns a ScalarType into the next one, so a private
// forward op takes a dtype as an `int`.

#include <c10/core/impl/TorchDispatchModeTLS.h>

namespace leanops {

/// Whether the private ops are being recorded in an FX graph, as under torch.compile and AOTInductor.
inline bool is_fx_tracing() {
  return c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::PROXY).has_value();
}

}  // namespace leanops
