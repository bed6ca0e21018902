#pragma once

// The variants of each kernel, and their launch.

#include "ops/scaled_dot_product_attention/cuda/scores.cuh"

// Before Ampere the kernels are empty, and are never launched.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define LEANOPS_FROM_AMPERE(...)
#pragma nv_diag_suppress declared_but_not_referenced
#else
#define LEANOPS_FROM_AMPERE(...) __VA_ARGS__
#endif

namespace leanops::cuda::attention {

/// Narrower heads are padded with zeros, to one panel or two.
template <class Element, int kPanelCount, bool kIsBiased, bool kIsPacked>
struct Plan : Scoring<Element, kIsBiased> {
  using T = Element;
  static constexpr int kPanels = kPanelCount, kTileBytes = kPanels * kPanelBytes;
  static constexpr bool kBiased = kIsBiased, kPacked = kIsPacked;
};

/// Calls `body(plan)`.
template <class Body>
void with_plan(const Problem& problem, const Body& body) {
  const auto with_panels = [&](auto element, auto panels) {
    const auto with_bias = [&](auto is_biased) {
      using T = decltype(element);
      constexpr int kPanels = decltype(panels)::value;
      if (problem.is_packed()) return body(Plan<T, kPanels, is_biased.value, true>{});
      body(Plan<T, kPanels, is_biased.value, false>{});
    };
    if (problem.bias.data || problem.block_mask.fills || !(problem.scale > 0)) return with_bias(std::true_type{});
    with_bias(std::false_type{});
  };
  const auto with_element = [&](auto element) {
    if (std::max(problem.width, problem.value_width) <= kTile)
      return with_panels(element, std::integral_constant<int, 1>{});
    with_panels(element, std::integral_constant<int, 2>{});
  };
  if (problem.dtype == DType::kFloat16) return with_element(__half{});
  with_element(__nv_bfloat16{});
}

/// How many groups a block has, and how many blocks must fit a multiprocessor. Groups share the tiles that stream past
/// them. Only Hopper is known to have the shared memory for two.
struct Shape {
  int groups, blocks;

  static constexpr Shape choose(Shape on_hopper, Shape elsewhere) { return LEANOPS_HOPPER ? on_hopper : elsewhere; }
};

/// Shared memory, in order: each group's own tiles, two stages of two tiles that stream, the kernel's extra bytes, and
/// for each group two stages of dropout bits, and then of the bias.
struct Layout {
  int tile_bytes, groups, own_tiles, extra_bytes;

  constexpr int own(int group, int which) const { return (group * own_tiles + which) * tile_bytes; }
  constexpr int streamed(int stage, int which) const { return own(groups, 0) + (2 * stage + which) * tile_bytes; }
  constexpr int extra() const { return streamed(2, 0); }
  constexpr int dropout_bits(int stage, int group) const {
    return extra() + extra_bytes + (stage * groups + group) * static_cast<int>(sizeof(DropoutBits));
  }
  constexpr int bias(int stage, int group) const { return dropout_bits(2, 0) + (stage * groups + group) * kPanelBytes; }
};

/// The groups of the kernel's block on this device, or 0 after a failure. Its launch bounds say how many.
template <auto kKernel>
int groups_of(const Launch& launch) {
  static OncePerDevice groups;
  return groups.get(launch, [&] {
    cudaFuncAttributes built{};
    const bool is_ready = cudaFuncGetAttributes(&built, kKernel) == cudaSuccess &&
                          allow_shared_memory<kKernel>(launch, launch.device.sharedMemPerBlockOptin);
    return is_ready ? built.maxThreadsPerBlock / kGroupThreads : 0;
  });
}

/// A block for each few tiles along `length` of each head. `layout_for(groups)` gives its Layout.
template <auto kKernel, class AnyProblem, class LayoutFor>
void launch_over(int64_t heads, int length, AnyProblem problem, const LayoutFor& layout_for, const Launch& launch) {
  const int groups = groups_of<kKernel>(launch);
  if (groups == 0) return;
  const Layout layout = layout_for(groups);
  problem.bias.is_staged &= static_cast<size_t>(layout.bias(2, 0)) <= launch.device.sharedMemPerBlockOptin;
  kKernel<<<heads * divide_up(length, groups * kTile), groups * kGroupThreads,
            layout.bias(problem.bias.is_staged ? 2 : 0, 0), launch.stream>>>(problem);
}

}  // namespace leanops::cuda::attention
