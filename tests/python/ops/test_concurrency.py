"""Thread counts, many callers at once, and CUDA streams."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import leanops
from agreement import assert_identical, random_like, step
from layouts import LAYOUTS
from module_table import MODULES, batch
from op_table import KEY, MAIN, ONE_OF_EACH, PREDICTABLE, each

CALLERS = 6


@pytest.fixture
def _restore_thread_count():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.cpu_kernel
@pytest.mark.usefixtures("_restore_thread_count")
@each(MAIN)
@pytest.mark.parametrize("layout", ["offset_by_one", "transposed"])
@pytest.mark.parametrize("shape", [(70, 5, 501), (5, 3, 9001)], ids=str)
def test_the_bits_do_not_depend_on_the_thread_count(row, layout, shape):
    row, inputs = row.keyed(), [LAYOUTS[layout](tensor) for tensor in row.sample(shape)]
    upstream, results = random_like(row(*inputs)), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(step(row, inputs, upstream))
    assert all(all(map(torch.equal, result, results[0])) for result in results[1:])


def at_once(work, device):
    """The results of `work(index)`, each from a thread, and on a GPU a stream, of its own."""
    start = threading.Barrier(CALLERS)

    def call(index):
        start.wait()
        if device == "cpu":
            return work(index)
        with torch.cuda.stream(torch.cuda.Stream()):
            result = work(index)
            torch.cuda.current_stream().synchronize()
            return result

    if device == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(CALLERS) as pool:
        return list(pool.map(call, range(CALLERS)))


@each([row for row in ONE_OF_EACH if row in PREDICTABLE])
def test_callers_at_once_get_what_they_would_alone(row, device):
    def work(index):
        call = row.keyed(torch.tensor([index, 1]))
        return [step(call, row.sample((9 + index, 200 * index + 8), device=device)) for _ in range(10)][-3:]

    assert_identical(at_once(work, device), [work(index) for index in range(CALLERS)])


@pytest.mark.parametrize("row", [row for row in MODULES if row.mask], ids=lambda row: row.name)
@pytest.mark.parametrize("scripted", [False, True], ids=["eager", "scripted"])
def test_callers_of_one_module_share_out_the_masks_of_a_single_caller(row, scripted, device):
    calls, x = 10, batch(device)

    def outputs_of(run):
        model = torch.jit.script(row.build(device)) if scripted else row.build(device)
        torch.manual_seed(5)
        results = run(lambda _: [model(x).detach().cpu().numpy().tobytes() for _ in range(calls)])
        return sorted(output for result in results for output in result)

    together = outputs_of(lambda work: at_once(work, device))
    assert together == outputs_of(lambda work: map(work, range(CALLERS)))
    assert len(set(together)) == CALLERS * calls


def keep_the_stream_busy():
    matrix = torch.zeros(4096, 4096, device="cuda")
    for _ in range(8):
        matrix = matrix @ matrix


@pytest.mark.cuda
@each(PREDICTABLE)
def test_a_call_waits_for_the_side_stream_that_is_still_writing_its_inputs(row):
    key, inputs = torch.tensor(KEY, device="cuda"), row.sample(device="cuda")
    upstream = random_like(row(*inputs))
    expected = step(row.keyed(key), inputs, upstream)
    sources = [key, *inputs, *upstream]
    late_key, *late = targets = [torch.zeros_like(tensor) for tensor in sources]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_the_stream_busy()
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
        actual = step(row.keyed(late_key), late[: len(inputs)], late[len(inputs) :])
    torch.cuda.synchronize()
    assert_identical(actual, expected)


@pytest.mark.cuda
@each(PREDICTABLE)
def test_neither_direction_waits_for_the_gpu(row):
    inputs = row.sample(device="cuda")
    calls = [row, row.keyed(), row.keyed(leanops.new_key("cuda"))]
    upstream = random_like(row(*inputs))
    expected = [step(call, inputs, upstream) for call in calls]
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = [step(call, inputs, upstream) for call in calls]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(actual[1:], expected[1:])


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each(ONE_OF_EACH)
def test_a_device_that_is_not_the_current_one_is_supported(row):
    results = []
    for current in (1, 0):
        with torch.cuda.device(current):
            torch.manual_seed(3)
            results.append(step(row, row.sample(device="cuda:1")))
            assert torch.cuda.current_device() == current
    assert_identical(*results)
