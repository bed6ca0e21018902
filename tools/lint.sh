#!/usr/bin/env bash
# usage: tools/lint.sh BUILD_FOLDER
# Runs every linter, even after one has failed. The folder holds compile_commands.json.
set -uo pipefail

build=$1
status=0

check() {
  echo "== $*"
  "$@" || status=1
}

# Files of a back end that is not built have no compile command, and their headers may be missing.
if grep -q LEANOPS_WITH_CUDA "$build/compile_commands.json"; then
  not_built='^$'
  # clang does not read nvcc's options. The host pass parses the kernels' bodies too.
  toolkit=$(dirname "$(sed -n 's/^CMAKE_CUDA_COMPILER:[A-Z]*=//p' "$build/CMakeCache.txt")")/..
  cuda_flags=(-x cuda --cuda-host-only -nocudalib "--cuda-path=$toolkit" -Wno-unknown-cuda-version -std=c++17 -I. -Iinclude)
else
  not_built='^ops/(cuda|vendor)/'
fi

each_in_parallel() { xargs --no-run-if-empty --max-procs "$(nproc)" -I{} "$@"; }

format_cpp() { tools/sources.sh h cpp cuh cu | xargs clang-format --dry-run --Werror; }

# clang has no omp.h of its own here, and nothing of ours depends on it.
tidy_cpp() {
  tools/sources.sh cpp | grep -Ev "$not_built" |
    each_in_parallel clang-tidy --quiet -p "$build" --extra-arg=-fno-openmp --extra-arg=-Wno-error {}
}

tidy_cuda() {
  tools/sources.sh cu | { grep -Ev "$not_built" || true; } | each_in_parallel clang-tidy --quiet {} -- "${cuda_flags[@]}"
}

check ruff check .
check ruff format --check .
check "${PYTHON:-python3}" -m mypy
check format_cpp
check tidy_cpp
check tidy_cuda
exit $status
