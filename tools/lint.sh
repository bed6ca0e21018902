#!/usr/bin/env bash
# usage: tools/lint.sh BUILD_FOLDER
# Runs every linter, even after one has failed. The folder holds compile_commands.json.
set -uo pipefail

build=$1
status=0
nvcc=$(sed -n 's/^CMAKE_CUDA_COMPILER:[A-Z]*=//p' "$build/CMakeCache.txt")

check() {
  echo "== $*"
  "$@" || status=1
}

each_in_parallel() { xargs --no-run-if-empty --max-procs "$(nproc)" -I{} "$@"; }

format_cpp() { tools/sources.sh h cpp cuh cu | xargs clang-format --dry-run --Werror; }

# What the build compiles, and the apps that are built apart from it.
cpp_units() {
  sed -nE 's/^ *"file": "(.*\.c(pp|xx))",?$/\1/p' "$build/compile_commands.json" | sort -u
  tools/sources.sh cpp | grep -E '^(examples|tests/consumer)/'
}

# clang has no omp.h of its own here, and nothing of ours depends on it.
tidy_cpp() {
  cpp_units | each_in_parallel clang-tidy --quiet -p "$build" --extra-arg=-fno-openmp --extra-arg=-Wno-error {}
}

# clang does not read nvcc's options. The host pass parses the kernels' bodies too. Kernels count threads and lanes in
# 32 bits on purpose, and CUDA's own indices are unsigned.
tidy_cuda() {
  tools/sources.sh cu | each_in_parallel clang-tidy --quiet {} \
    --checks=-bugprone-implicit-widening-of-multiplication-result,-bugprone-narrowing-conversions -- \
    -x cuda --cuda-host-only -nocudalib "--cuda-path=${nvcc%/*}/.." -Wno-unknown-cuda-version -std=c++17 -I. -Iinclude
}

# A T4 takes other branches and fewer threads than the GPU that CI builds for. The shared kernels take minutes, and are
# left to `make wheel`.
compile_for_t4() {
  tools/sources.sh cu | grep -E '^ops/[^/]+/cuda/' | each_in_parallel "$nvcc" --cubin -arch=sm_75 -std=c++17 \
    --expt-relaxed-constexpr -Werror=all-warnings -I. -Iinclude -o "$build/t4.cubin" {}
}

check ruff check .
check ruff format --check .
check "${PYTHON:-python3}" -m mypy
check format_cpp
check tidy_cpp
if grep -q LEANOPS_WITH_CUDA "$build/compile_commands.json"; then
  check tidy_cuda
  check compile_for_t4
fi
exit $status
