"""Nothing leaks, and running out of memory does no harm."""

import ctypes
import gc
import itertools
import statistics

import pytest
import torch

import leanops
from agreement import assert_identical, random_like, step
from op_table import ONE_OF_EACH, each

LIBC = ctypes.CDLL(None)


class HeapUse(ctypes.Structure):
    """glibc's struct mallinfo2."""

    FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in FIELDS.split())


def host_bytes():
    gc.collect()
    LIBC.mallinfo2.restype = HeapUse
    use = LIBC.mallinfo2()
    return use.uordblks + use.hblkhd


@pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="measures the heap with glibc 2.33 or later")
@pytest.mark.slow
def test_ten_thousand_steps_leak_nothing(device):
    rounds, steps = 5, 2_000
    x, vector = (torch.randn(shape, device=device, requires_grad=True) for shape in [(4, 16), 16])
    state, matrix = leanops.CudnnDropoutState(1), torch.randn(16, 16, device=device, requires_grad=True)

    def train(count):
        for _ in range(count):
            y = leanops.dropout_(leanops.bias_add(leanops.value(x), vector, backend="cublas"), 0.1)
            y = leanops.cudnn_dropout(leanops.dropout(y, 0.1, shared_dims=[0]), 0.1, state=state)
            y = leanops.bias_dropout_add(y, vector, x, 0.1, activation="gelu")
            y = leanops.linear(leanops.norm(y, vector, vector), matrix, vector, x, 0.1, activation="gelu")
            normed, _ = leanops.bias_dropout_add_norm(y, vector, x, vector, vector, 0.1)
            torch.autograd.grad(normed, [x, vector, matrix], x)
        if device == "cuda":
            torch.cuda.synchronize()
        return host_bytes(), torch.cuda.memory_allocated() if device == "cuda" else 0

    on_host, on_device = zip(train(200), *(train(steps) for _ in range(rounds)), strict=True)
    # A leak shows in every round, unlike a buffer that the CUDA driver grows once. malloc's smallest block is 32 bytes.
    assert statistics.median(after - before for before, after in itertools.pairwise(on_host)) < 16 * steps
    assert len(set(on_device)) == 1


@each(ONE_OF_EACH)
def test_the_call_after_running_out_of_memory_works(row, device):
    def seeded_step():
        torch.manual_seed(3)
        return step(row, row.sample(device=device))

    before = seeded_step()
    # More than an address space holds, so no setting of overcommit grants it.
    sizes = (-1, 2**50, -1) if row.op == "varlen_attention" else (2**50, -1, -1)  # Offsets count tokens in int32.
    petabytes = [t.expand(sizes) if t.dim() == 3 else t for t in row.sample((1, 1, 16), device=device)]
    with pytest.raises(RuntimeError, match="memory"):
        row(*petabytes)
    assert_identical(seeded_step(), before)


@pytest.mark.cuda
@each(ONE_OF_EACH)
def test_running_out_at_any_point_of_a_step_frees_what_it_took(row):
    torch.cuda.empty_cache()
    inputs = row.sample((1024, 4096), device="cuda")
    upstream = random_like(row(*inputs))

    def seeded_step():
        torch.manual_seed(3)
        return step(row, inputs, upstream)

    expected, refusals, actual = seeded_step(), 0, None
    gc.collect()
    torch.cuda.empty_cache()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    try:
        while actual is None:
            torch.cuda.set_per_process_memory_fraction((reserved + refusals * 2**22) / torch.cuda.mem_get_info()[1])
            try:
                actual = seeded_step()
            except torch.OutOfMemoryError:
                refusals += 1
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_identical(actual, expected)
    del actual
    gc.collect()
    assert torch.cuda.memory_allocated() == allocated
    if refusals == 0:
        pytest.skip("the allocator had enough room in blocks that earlier tests still hold")
