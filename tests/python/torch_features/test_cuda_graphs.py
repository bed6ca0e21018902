"""A captured call draws a fresh key on each replay: the one that an eager call would draw."""

import pytest
import torch

import leanops
from agreement import assert_identical, random_like, step
from module_table import MODULES, batch
from op_table import KEYED, P, each
from subjects import WITHOUT_CUDNN, is_portable, seeded

pytestmark = pytest.mark.cuda

CAPTURABLE_MODULES = [row for row in MODULES if row.mask != "cudnn" and "portable=True" not in repr(row.build())]


def captured(call, generator=None):
    """A function that replays `call` and returns a copy of its results."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    if generator is not None:
        graph.register_generator_state(generator)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()
    torch.cuda.synchronize()
    # Not torch.cuda.graph, which empties the allocator's cache each time.
    with torch.cuda.stream(side):
        graph.capture_begin()
        try:
            results = call()
        finally:
            graph.capture_end()

    def replay():
        graph.replay()
        return [result.clone() for result in results]

    return replay


def stepper(row):
    inputs = row.sample(device="cuda")
    upstream = random_like(row(*inputs))
    return lambda: step(row, inputs, upstream)


def in_turn(*calls):
    return [call() for call in calls]


@each([row for row in WITHOUT_CUDNN if not is_portable(row)])
def test_replays_of_forward_and_backward_equal_eager_steps(row):
    eager = stepper(row)
    replay = captured(eager)
    expected = seeded(in_turn, eager, eager, eager)
    assert torch.equal(expected[0][0], expected[1][0]) != row.drops
    assert_identical(seeded(in_turn, replay, replay, replay), expected)
    assert_identical(seeded(in_turn, replay, eager, replay), expected)


def test_a_first_replay_that_overtakes_the_capturing_stream_draws_eagers_mask():
    """Capture queues a write of 0 to the graph's offset on its own stream. Here that lands in the midst of a replay."""
    cycles = 40_000_000  # about 20 ms
    x, side, pool = torch.ones(4096, device="cuda"), torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def record(delay):
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(delay)
            graph.capture_begin(pool)
            torch.cuda._sleep(3 * delay)
            y = leanops.dropout(x, P)
            graph.capture_end()
        return graph, y

    def after_one_draw(call):
        torch.manual_seed(3)
        leanops.dropout(x, P)
        return call()

    def record_and_replay():
        graph, y = record(cycles)
        graph.replay()
        torch.cuda.synchronize()
        return y

    expected = after_one_draw(lambda: leanops.dropout(x, P))
    # Loading a kernel or allocating would wait for the GPU, and hide the race. While this graph lives, the generator
    # keeps its offset's memory, and the pool has blocks to spare.
    warm, _ = record(1)
    warm.replay()
    assert_identical(after_one_draw(record_and_replay), expected)


@each(KEYED)
def test_replays_follow_a_registered_generator(row):
    generator = torch.Generator("cuda")
    eager = stepper(row.but(generator=generator))
    replay = captured(eager, generator)
    generator.manual_seed(5)
    expected = in_turn(eager, eager)
    generator.manual_seed(5)
    assert_identical(in_turn(replay, replay), expected)


@each(KEYED)
def test_a_replay_reads_its_key_again(row):
    key = leanops.new_key("cuda")
    eager = stepper(row.keyed(key))
    replay = captured(eager)
    key.copy_(leanops.new_key("cuda"))
    assert_identical(replay(), eager())


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("source", ["key", "generator"])
@each(KEYED)
def test_a_key_or_generator_on_the_cpu_is_refused_during_capture(row, source):
    row = row.keyed() if source == "key" else row.but(generator=torch.Generator())
    with pytest.raises(ValueError, match=rf"leanops.{row.op}: \w*{source} is on the cpu during CUDA graph capture"):
        captured(stepper(row))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@each([row for row in WITHOUT_CUDNN if is_portable(row)])
def test_a_portable_module_is_refused_during_capture(row):
    with pytest.raises(ValueError, match="key is on the cpu during CUDA graph capture"):
        captured(stepper(row))


@pytest.mark.parametrize("row", CAPTURABLE_MODULES, ids=lambda row: row.name)
def test_a_graphed_module_equals_the_eager_one(row):
    x = batch("cuda")
    graphed = torch.cuda.make_graphed_callables(row.build("cuda"), (x.clone().requires_grad_(),))

    def two_steps(model):
        return [[result.clone() for result in step(lambda x: (model(x),), [x])] for _ in range(2)]

    assert_identical(seeded(two_steps, graphed), seeded(two_steps, row.build("cuda")))
