"""On a GPU, `linear` follows torch's choice of a BLAS library and of its workspace."""

import sys

import pytest
import torch

from agreement import assert_agrees
from op_table import named
from programs import PACKAGE, run

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("library", ["cublas", "cublaslt"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_either_library_gives_the_result(library, dtype):
    (row,), before = named("linear"), torch.backends.cuda.preferred_blas_library()
    torch.backends.cuda.preferred_blas_library(library)
    try:
        assert_agrees(row, row.sample((256, 128), device="cuda", dtype=dtype))
    finally:
        torch.backends.cuda.preferred_blas_library(before)


def test_a_gemm_takes_no_workspace_where_torch_allows_none():
    program = """
import torch, leanops
x, weight = torch.randn(2, 64, 2**18, device="cuda", dtype=torch.bfloat16)  # So long a sum is split, given room.
exact = x.double() @ weight.double().T
torch.backends.cuda.preferred_blas_library("cublaslt")
before = torch.cuda.memory_allocated()
torch.cuda.reset_peak_memory_stats()
y = leanops.linear(x, weight)
print(torch.cuda.max_memory_allocated() - before - y.nbytes, ((y - exact).norm() / exact.norm()).item())
"""
    output = run(sys.executable, "-c", program, PYTHONPATH=PACKAGE.parent, CUBLASLT_WORKSPACE_SIZE=0)
    workspace, error = map(float, output.splitlines()[-1].split())
    assert workspace == 0
    assert error < 0.01
