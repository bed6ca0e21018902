#include <curand_kernel.h>

#include <memory>
#include <stdexcept>

#include "tests/cpp/curand_draws.h"

namespace leanops::test {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

__device__ uint32_t half_draw(uint64_t seed, uint64_t offset, uint64_t subsequence, uint64_t lane) {
  curandStatePhilox4_32_10_t state;
  curand_init(seed, subsequence, 4 * offset, &state);
  const uint4 block = curand4(&state);
  const uint32_t words[] = {block.x, block.y, block.z, block.w};
  return lane % 2 ? words[lane / 2] >> 16 : words[lane / 2] & 0xFFFF;
}

__global__ void draw(uint32_t* draws, uint64_t seed, uint64_t offset, uint64_t first, uint32_t count) {
  const uint32_t position = blockIdx.x * blockDim.x + threadIdx.x;
  if (position >= count) return;
  const uint64_t i = first + position;
  draws[position] = half_draw(seed, offset, i / 8, i % 8) << 16 | half_draw(seed, offset, i / 8 + (1ULL << 63), i % 8);
}

}  // namespace

std::vector<uint32_t> curand_draws(uint64_t seed, uint64_t offset, uint64_t first, uint32_t count) {
  constexpr uint32_t kThreads = 256;
  const size_t bytes = count * sizeof(uint32_t);
  uint32_t* on_device = nullptr;
  check(cudaMalloc(&on_device, bytes));
  const std::unique_ptr<uint32_t, decltype(&cudaFree)> owner(on_device, cudaFree);

  draw<<<(count + kThreads - 1) / kThreads, kThreads>>>(on_device, seed, offset, first, count);
  check(cudaGetLastError());
  std::vector<uint32_t> draws(count);
  check(cudaMemcpy(draws.data(), on_device, bytes, cudaMemcpyDeviceToHost));
  return draws;
}

}  // namespace leanops::test
