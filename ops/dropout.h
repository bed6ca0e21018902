#pragma once

#include "ops/mask.h"

namespace leanops {

namespace keyed {
at::Tensor dropout(const at::Tensor& x, const at::Tensor& key, double p, c10::SymIntArrayRef index_map);
void dropout_(const at::Tensor& x, const at::Tensor& key, double p, c10::SymIntArrayRef index_map);
}  // namespace keyed

namespace plain {
at::Tensor dropout(const at::Tensor& x, const at::Tensor& key, double p, c10::SymIntArrayRef index_map);
void dropout_(const at::Tensor& x, const at::Tensor& key, double p, c10::SymIntArrayRef index_map);
}  // namespace plain

}  // namespace leanops
