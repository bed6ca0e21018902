#pragma once

// Always inlined: of an out-of-line copy the linker would keep one instruction set's version for every caller.
#ifdef __CUDACC__
#define LEANOPS_INLINE __device__ __forceinline__
#else
#define LEANOPS_INLINE inline __attribute__((always_inline))
#endif
#define LEANOPS_INLINE_LAMBDA __attribute__((always_inline))
