#!/usr/bin/env bash
# usage: tools/compute_sanitize.sh PROGRAM [ARGUMENT...]
# Runs a GoogleTest program's GPU tests under each of compute-sanitizer's checks, and fails if any finds an error.
# racecheck takes tens of minutes in one process. GTEST_TOTAL_SHARDS and GTEST_SHARD_INDEX pick one part of the tests.
set -euo pipefail

# torch's caching allocator would hide overruns and stale reads inside its large blocks.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1

status=0
for tool in ${SANITIZER_TOOLS:-memcheck racecheck initcheck}; do
  echo "== compute-sanitizer $tool"
  left_out='*_cpu'
  case $tool in
    racecheck)
      # It loses track of launches from several host threads, and stops checking.
      left_out+=':*ManyThreads*'
      # On Hopper it reports a hazard inside the kernel that cuBLAS picks for this head, and crashes if told to skip that
      # kernel. It does both with a plain torch.mm of the same shape.
      left_out+=':*capped_head*'
      ;;
    initcheck)
      # With several host threads it takes what a kernel has stored for unwritten, as it does in plain LibTorch.
      left_out+=':*ManyThreads*'
      # It takes what some of cuBLAS's kernels store for unwritten, as it does every 16-bit product on Hopper.
      left_out+=':*cublas*:*EveryGemm*:*UnderAutocast*:*adapter*:*_head_cuda'
      # It counts all 16 bytes of a short asynchronous copy as read, which is how a bias of an odd length ends.
      left_out+=':Attention.*InEachDtype*:EveryPrivateOp.*attention*'
      ;;
  esac
  # torch turns a failed CUDA call into an exception, and some tests fail one on purpose.
  compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no "$@" "--gtest_filter=-$left_out" || status=1
done
exit $status
