#pragma once

#include <cstdint>
#include <vector>

namespace leanops::test {

/// The mask's 32-bit draws for `count` indices from `first`, made on the GPU by cuRAND's public API alone.
std::vector<uint32_t> curand_draws(uint64_t seed, uint64_t offset, uint64_t first, uint32_t count);

}  // namespace leanops::test
