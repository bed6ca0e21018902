"""Attention on empty, broadcast and lopsided shapes: its results, its memory, and its bits at each thread count."""

import contextlib
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import leanops
from agreement import assert_identical, assert_rounds_from, fresh_memory_as_nan, leaves, random_like, step
from op_table import KEY, P, reference_mask, stock_attention

attention = leanops.scaled_dot_product_attention
# Takes our kernel, and drops nothing.
TINY_P = 1e-12


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def edge_call(chance, device):
    """Inputs that get gradients, and the other arguments. Any size may be 0, or broadcast, or missing."""

    def size():
        return chance.choice([0, 1, 2, 3, 3, 3])

    def part_of(shape):
        shape = [1 if chance.random() < 0.15 else length for length in shape]
        return shape[chance.randrange(len(shape) + 1) :] if chance.random() < 0.15 else shape

    batch, queries, keys, width = [size() for _ in range(chance.choice([0, 1, 2, 2, 2, 3]))], size(), size(), size()
    # Torch divides by a count of 0 heads.
    enable_gqa = bool(batch) and batch[-1] > 0 and chance.random() < 0.3
    query_batch = [*batch[:-1], 2 * batch[-1]] if enable_gqa else batch
    shapes = [
        [*part_of(query_batch), queries, width],
        [*part_of(batch), keys, width],
        [*part_of(batch), keys, chance.choice([width, size()])],
    ]
    inputs = [torch.randn(shape).to(device) for shape in shapes]
    options = {"is_causal": chance.random() < 0.4, "enable_gqa": enable_gqa}
    mask, kind = torch.randn(part_of([*query_batch, queries, keys])).to(device), chance.randrange(3)
    if kind == 1:
        inputs.append(mask)
    elif kind == 2:
        options["attn_mask"] = mask > -0.5
    return inputs, options


def results_of(function, inputs, **options):
    """As `step`, but an input that the output does not depend on gets zeros."""
    inputs = leaves(inputs)
    output = function(*inputs, **options)
    return output, *torch.autograd.grad(output, inputs, random_like([output]), materialize_grads=True)


def divides(grouped, query):
    return grouped.size(-3) > 0 and query.size(-3) % grouped.size(-3) == 0


def torchs(query, key, value, attn_mask=None, *, is_causal, enable_gqa):
    """Its unfused kernel, which takes most shapes, but needs a causal mask folded into the other."""
    if enable_gqa and any(x.size(-3) != query.size(-3) and not divides(x, query) for x in (key, value)):
        raise IndexError("The heads cannot be grouped. torch 2.16 notices only if no operand is empty.")
    if is_causal and attn_mask is not None:
        sees = torch.ones(query.size(-2), key.size(-2), dtype=torch.bool, device=query.device).tril()
        attn_mask = attn_mask & sees if attn_mask.dtype == torch.bool else attn_mask.where(sees, -torch.inf)
        is_causal = False
    # Where an operand is empty, torch 2.16 neither broadcasts the query nor checks that the mask broadcasts.
    if 0 in (query.numel(), key.numel(), value.numel()):
        own = 3 if enable_gqa else 2
        leading = torch.broadcast_shapes(*(x.shape[:-own] for x in (query, key, value)))
        query = query.expand(*leading, *query.shape[-own:])
        attn_mask = None if attn_mask is None else attn_mask.expand(*query.shape[:-1], key.size(-2))
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, is_causal=is_causal, enable_gqa=enable_gqa)


def test_every_edge_shape_that_torch_takes_gives_torchs_result(device):
    chance, calls, compared = random.Random(0), 600, 0
    for _ in range(calls):
        inputs, options = edge_call(chance, device)
        try:
            expected = results_of(torchs, inputs, **options)
        except (RuntimeError, IndexError):
            continue
        compared += 1
        for dropout in ({}, {"dropout_p": TINY_P, "dropout_key": torch.tensor(KEY)}):
            case = f"{[x.shape for x in inputs]}, {options}, {dropout}"
            actual = results_of(attention, inputs, **options, **dropout)
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, msg=lambda text, case=case: case + text)
    assert compared > calls / 2


@pytest.mark.parametrize("fill", [False, -torch.inf])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_mask_joins_is_causal_where_torch_takes_only_one(fill, backend, device):
    inputs = [torch.randn(2, 3, length, 8, device=device) for length in (7, 9, 9)]
    seen = torch.arange(9, device=device) < torch.tensor([9, 4], device=device).view(2, 1, 1, 1)
    options = {"attn_mask": seen if fill is False else torch.where(seen, 0.0, fill), "is_causal": True}
    torch.compiler.reset()
    with sdpa_kernel(SDPBackend.MATH):
        actual = results_of(torch.compile(attention, backend=backend) if backend else attention, inputs, **options)
    torch.testing.assert_close(actual, results_of(torchs, inputs, **options, enable_gqa=False), rtol=1e-4, atol=1e-4)


def peak_bytes(call):
    """Of the blocks that torch's allocator gives to this thread. Other threads take the same scratch each."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


# Query's heads, key's heads, queries, keys and width.
LOPSIDED = {
    "one_query": (1, 1, 1, 50_000, 32),
    "one_query_a_head": (8, 8, 1, 8_000, 32),
    "one_key": (1, 1, 50_000, 1, 32),
    "one_query_of_width_one": (1, 1, 1, 400_000, 1),
    "one_key_of_width_one": (1, 1, 400_000, 1, 1),
    "width_one": (1, 1, 1000, 1000, 1),
    "wide_heads": (4, 4, 2, 2, 2048),
    "wide_heads_with_a_tile_of_keys": (4, 4, 2, 128, 2048),
    "heads_too_wide_for_tiles": (8, 8, 2, 2, 100_000),
    "many_heads": (20_000, 20_000, 2, 2, 4),
    "one_shared_key_head": (16, 1, 1, 5_000, 32),
}


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("shape", LOPSIDED)
@pytest.mark.parametrize("count", [1, 4])
def test_no_lopsided_shape_takes_more_memory_than_in_torch(shape, count):
    heads, key_heads, queries, keys, width = LOPSIDED[shape]
    inputs = [torch.ones(1, heads, queries, width), *torch.ones(2, 1, key_heads, keys, width)]

    def peaks(function):
        def call(*inputs):
            return (function(*inputs, dropout_p=P, enable_gqa=True),)

        return peak_bytes(lambda: call(*inputs)), peak_bytes(lambda: step(call, inputs, inputs[:1]))

    with threads(count):
        for ours, stock in zip(peaks(attention), peaks(F.scaled_dot_product_attention), strict=True):
            assert ours <= stock + 2**21


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("batch", [(1, 1), (1,)], ids=["fused_in_torch", "unfused_in_torch"])
def test_a_padding_mask_with_is_causal_takes_linear_memory_without_dropout(batch):
    length = 4096
    x, padding = torch.randn(*batch, length, 8), torch.ones(*batch, 1, length, dtype=torch.bool)
    with threads(2):
        peak = peak_bytes(lambda: step(lambda x: (attention(x, x, x, padding, is_causal=True),), [x]))
    assert peak < length**2 * x.itemsize / 8


def assert_right_with_the_same_bits(inputs, counts, **options):
    key = torch.tensor(KEY)

    def drop(weights):
        return weights * reference_mask(weights.shape, P, key) / (1 - P)

    upstream, runs = random_like(inputs[:1]), []
    for count in counts:
        with threads(count), fresh_memory_as_nan():
            runs.append(step(lambda *x: (attention(*x, dropout_p=P, dropout_key=key, **options),), inputs, upstream))
    assert_identical(runs[1:], runs[:1] * (len(counts) - 1))
    wide = [x.double() for x in inputs]
    expected = step(lambda *x: (stock_attention(*x, **options, drop=drop),), wide, [upstream[0].double()])
    compute = torch.promote_types(inputs[0].dtype, torch.float32)
    for name, result, exact in zip(["output", "query", "key", "value", "attn_mask"], runs[0], expected, strict=False):
        terms = max(runs[0][0].numel() / exact.numel(), 1)
        assert_rounds_from(result, exact, name, compute=compute, terms=terms)


def masks_for(*weights):
    """No learned mask, and then one of each shape that broadcasts."""
    return pytest.mark.parametrize("mask", [None, *itertools.product(*((1, size) for size in weights))], ids=str)


def normal(*shapes, dtype=torch.float32):
    return [torch.randn(shape).to(dtype) for shape in shapes if shape is not None]


@pytest.mark.cpu_kernel
@pytest.mark.parametrize("is_causal", [False, True])
@masks_for(2, 390, 270)
def test_few_heads_split_among_many_threads_give_one_threads_bits(mask, is_causal):
    assert_right_with_the_same_bits(normal((2, 390, 8), (2, 270, 8), (2, 270, 8), mask), [1, 3, 7], is_causal=is_causal)


@pytest.mark.cpu_kernel
@pytest.mark.parametrize("is_causal", [False, True])
@masks_for(2, 3, 7001)
def test_keys_too_long_for_a_thread_to_keep_give_the_same_bits(mask, is_causal):
    inputs = normal((2, 3, 32), (1, 7001, 32), (1, 7001, 32), mask)
    assert_right_with_the_same_bits(inputs, [1, 5], is_causal=is_causal, enable_gqa=True)


@pytest.mark.cpu_kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(200, 2900), (600, 140)], ids=["weights_do_not_fit", "tall"])
def test_a_split_head_gives_the_same_bits_in_every_dtype(queries, keys, dtype):
    assert_right_with_the_same_bits(normal((1, queries, 5), (1, keys, 5), (1, keys, 5), dtype=dtype), [1, 6])


@pytest.mark.cuda
def test_float32_with_a_key_ignores_tf32(monkeypatch):
    inputs, runs = [x.cuda() for x in normal(*[(2, 4, 256, 64)] * 3)], []
    for allowed in (True, False):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allowed)
        runs.append(step(lambda *x: (attention(*x, dropout_p=P, dropout_key=torch.tensor(KEY)),), inputs))
    assert_identical(*runs)


@pytest.mark.cuda
def test_a_gpu_takes_under_a_gibibyte_for_very_many_heads_with_long_keys():
    # One query's weights, over all heads, take 512 MiB. Heads that share memory keep the inputs small.
    heads, keys = 4096, 32768
    query = torch.randn(heads, 2, 4, device="cuda", requires_grad=True)
    memory = torch.randn(1, keys, 4, device="cuda").expand(heads, -1, -1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output = attention(query, memory, memory, dropout_p=TINY_P, dropout_key=torch.tensor(KEY))
    (grad,) = torch.autograd.grad(output, query, torch.ones_like(output))
    assert torch.cuda.max_memory_allocated() - before < 2**30
    some = slice(None, None, 511)
    wide = memory[some].double()
    expected = step(
        lambda query: (stock_attention(query, wide, wide, drop=lambda weights: weights),),
        [query[some].double()],
        [torch.ones_like(output[some]).double()],
    )
    torch.testing.assert_close([output[some].double(), grad[some].double()], expected, rtol=1e-3, atol=1e-3)
