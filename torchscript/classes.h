#pragma once

namespace leanops {

/// Registers torch.classes.leanops. Call it before defining an op whose schema names one of those classes: the order
/// in which files are initialised is not defined. Later calls do nothing.
void register_classes();

}  // namespace leanops
