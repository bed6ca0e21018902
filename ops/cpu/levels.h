#pragma once

// A CPU kernel is compiled once for each instruction set, in the namespace `cpu::CPU_CAPABILITY`. There it specialises
// `run_at<kLevel>` for its job, and code that every CPU can run calls `run`.

#include <cstdint>

namespace leanops::cpu {

/// Named as at::vec names them.
enum class Level : uint8_t { DEFAULT, AVX2, AVX512 };

/// Follows torch's choice, and so ATEN_CPU_CAPABILITY.
Level best_level();

template <Level kAt, class Job, class Outputs>
void run_at(const Job&, const Outputs&);

template <class Job, class Outputs>
void run(const Job& job, const Outputs& outputs) {
#ifdef __x86_64__
  switch (best_level()) {
    case Level::AVX512:
      return run_at<Level::AVX512>(job, outputs);
    case Level::AVX2:
      return run_at<Level::AVX2>(job, outputs);
    case Level::DEFAULT:
      break;
  }
#endif
  run_at<Level::DEFAULT>(job, outputs);
}

#ifdef CPU_CAPABILITY
constexpr Level kLevel = Level::CPU_CAPABILITY;
#endif

}  // namespace leanops::cpu
