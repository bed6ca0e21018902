#!/usr/bin/env bash
# usage: tools/test.sh CPP_TESTS [PYTEST_ARGUMENT...]
# Runs every test at this machine's best CPU level, and those of the CPU kernels again at each lower one.
# With ONLY_CPP_BELOW=1, only the C++ tests are repeated. With FAST=1 nothing is, and slow tests are left out.
set -euo pipefail

cpp_tests=$1
shift
python=${PYTHON:-python3}

pytest=("$python" -m pytest -q)
if "$python" -c "import xdist" 2>/dev/null; then
  pytest+=(--numprocesses=logical --maxprocesses=4 --dist=loadfile)
  # The workers fill the cores, so a thread that spins keeps the one that it waits for from running.
  export OMP_WAIT_POLICY=passive
fi

best=$("$python" -c "import torch; print(torch.backends.cpu.get_cpu_capability())")
case $best in
  AVX512) lower=(avx2 default) ;;
  AVX2) lower=(default) ;;
  *) lower=() ;;
esac

echo "== CPU level $best"
"$cpp_tests" --gtest_brief=1
if [[ ${FAST:-} == 1 ]]; then exec "${pytest[@]}" -m "not slow and not large" "$@"; fi
"${pytest[@]}" "$@"

no_test_selected=5
for level in "${lower[@]}"; do
  echo "== CPU level $level"
  export ATEN_CPU_CAPABILITY=$level
  "$cpp_tests" --gtest_brief=1 --gtest_filter='-*_cuda:*Curand*'
  if [[ ${ONLY_CPP_BELOW:-} == 1 ]]; then continue; fi
  # The caller's arguments may pick tests that use no CPU kernel.
  "${pytest[@]}" "$@" -m "cpu_kernel and not cuda and not large" || (($? == no_test_selected && $# > 0))
done
