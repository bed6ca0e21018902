"""What is particular to `varlen_attention`. test_packed_sequences.py takes its kernels through every kind of mask."""

import math

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import leanops
from agreement import assert_identical, fresh_memory_as_nan, leaves, random_like, step
from dtensors import spread
from op_table import KEY, P
from packed_sequences import Side, assert_near, attend_to_each
from programs import run_python
from random_state import untouched_generators
from ranks import on_ranks

pytestmark = pytest.mark.cpu_kernel

QUERIES, OTHER_KEYS = Side((70, 0, 1, 400, 64, 129), 403), Side((3, 20, 0, 270, 65, 330), 336)
SHORT = Side((3, 0, 5, 1), 5)
WINDOWS = [(0, 0), (64, 64), (5, 130), (200, 0), (-1, 3), (63, -1), (-1, -1), (2**40, 2**31 - 2)]


def operands(queries, keys, device, dtype=torch.float32, width=8, value_width=None):
    shapes = (queries.tokens, 4, width), (keys.tokens, 2, width), (keys.tokens, 2, value_width or width)
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def attention(queries, keys, *inputs, **options):
    offsets = (side.offsets(inputs[0].device) for side in (queries, keys))
    return leanops.varlen_attention(*inputs, *offsets, queries.padded_length, keys.padded_length, **options)


def assert_matches(queries, keys, inputs, p=P, is_causal=False, window=None):
    left, right = (math.inf if side < 0 else side for side in window or (-1, -1))
    options = {"dropout_p": p, "is_causal": is_causal, "window": window, "dropout_key": torch.tensor(KEY)}

    def stock(*wide):
        *heads, stored = (each.transpose(0, 1)[None] for each in (*wide, actual[0]))
        output = attend_to_each(queries, keys, *heads, band=(left, 0 if is_causal else right), p=p, stored=stored)
        return (output[0].transpose(0, 1),)

    with fresh_memory_as_nan():
        actual = step(lambda *inputs: (attention(queries, keys, *inputs, **options),), inputs)
    upstream = [each.double() for each in random_like(actual[:1])]
    assert_near(actual, step(stock, [each.double() for each in inputs], upstream))


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("keys", [QUERIES, OTHER_KEYS], ids=["self", "cross"])
@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 8), (torch.bfloat16, 64), (torch.float16, 128)], ids=str)
def test_a_sliding_window(window, keys, dtype, width, device):
    assert_matches(QUERIES, keys, operands(QUERIES, keys, device, dtype, width), window=window)


@pytest.mark.parametrize("window", [None, (100, 100)], ids=str)
@pytest.mark.parametrize("p", [0.0, P])
def test_a_causal_mask_counts_from_the_first_query_and_key_of_a_sequence(window, p, device):
    inputs = operands(QUERIES, OTHER_KEYS, device, torch.bfloat16, 32, value_width=72)
    assert_matches(QUERIES, OTHER_KEYS, inputs, p, is_causal=True, window=window)


def test_a_window_on_the_blockwise_path(device):
    assert_matches(SHORT, SHORT, operands(SHORT, SHORT, device, width=520), window=(1, 2))


@pytest.mark.cuda
def test_one_long_sequence_among_many_takes_no_memory_for_padding():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs Ampere or later")
    side = Side((8192,) + (3,) * 20000, 8192)
    inputs = operands(side, side, "cuda", torch.bfloat16, 64)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = step(lambda *inputs: (attention(side, side, *inputs, dropout_p=P, window=(100, 100)),), inputs)
    assert torch.cuda.max_memory_allocated() - before < 12 * inputs[0].nbytes
    assert all(each.isfinite().all() for each in results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_draws_the_mask_of_the_right_padded_batch(dtype, device):
    padded = torch.randn(3, 6, 2, 403, 16, device=device).to(dtype)
    torch.manual_seed(1)
    actual = attention(QUERIES, QUERIES, *(QUERIES.packed(each)[0].transpose(0, 1) for each in padded), dropout_p=P)
    torch.manual_seed(1)
    seen, key = QUERIES.is_real(device)[:, None, None], leanops.new_key(device)
    expected = QUERIES.packed(leanops.scaled_dot_product_attention(*padded, seen, P, dropout_key=key))
    assert_near([actual], [expected[0].transpose(0, 1).double()])


@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_runs_under_any_choice_of_torchs_kernels(backend, dtype, device):
    with sdpa_kernel(backend):
        assert_matches(SHORT, SHORT, operands(SHORT, SHORT, device, dtype), p=0.0, is_causal=True)


def test_offsets_may_be_strided_and_the_operands_parts_of_one_projection(device):
    qkv, offsets = torch.randn(SHORT.tokens, 3, 2, 16, device=device).bfloat16(), SHORT.offsets(device)
    strided = offsets.repeat_interleave(2)[1::2]
    expected = step(lambda x: (attention(SHORT, SHORT, *(each.clone() for each in x.unbind(1))),), [qkv])
    assert_identical(step(lambda x: (leanops.varlen_attention(*x.unbind(1), strided, strided, 5, 5),), [qkv]), expected)


def test_the_output_may_be_edited_in_place(device):
    inputs = operands(SHORT, SHORT, device, torch.bfloat16)
    expected = step(lambda *inputs: (attention(SHORT, SHORT, *inputs) * 2,), inputs)
    assert_identical(step(lambda *inputs: (attention(SHORT, SHORT, *inputs).mul_(2),), inputs), expected)


def test_backward_refuses_offsets_that_have_changed(device):
    offsets = SHORT.offsets(device)
    output = leanops.varlen_attention(*leaves(operands(SHORT, SHORT, device)), offsets, offsets, 5, 5)
    offsets[1] = 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_one_graph_serves_any_offsets_and_lengths(device):
    torch.compiler.reset()
    compiled = torch.compile(leanops.varlen_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for side, stance in (Side((3, 9, 5, 1, 1, 2), 10), "default"), (Side((30, 0, 7, 12), 31), "fail_on_recompile"):
        sequences = side.offsets(device), side.offsets(device), side.padded_length, side.padded_length
        inputs, options = operands(side, side, device), {"window": (2, 1), "dropout_key": torch.tensor(KEY)}

        def results(call, sequences=sequences, inputs=inputs, options=options):
            return step(lambda *inputs: (call(*inputs, *sequences, P, **options),), inputs)

        with torch.compiler.set_stance(stance):
            assert_identical(results(compiled), results(leanops.varlen_attention))


def test_its_flops_count_as_those_of_the_padded_batch():
    with FlopCounterMode(display=False) as counter:
        attention(SHORT, SHORT, *operands(SHORT, SHORT, "cpu"))
    sequences, heads, length, width = 4, 4, 5, 8
    assert counter.get_total_flops() == 2 * 2 * sequences * heads * length * length * width


@on_ranks
def test_a_dtensor_is_refused():
    inputs = [spread(each, [Shard(1)]) for each in operands(SHORT, SHORT, "cpu")]
    with pytest.raises(TypeError, match=r"leanops\.varlen_attention: query must not be a DTensor"):
        attention(SHORT, SHORT, *inputs)


def int32(*entries):
    return torch.tensor(entries, dtype=torch.int32)


BAD_OFFSETS = {
    "late_start": (int32(1, 3, 3, 8, 9), "cu_seqlens_k must run from 0 to the 9 tokens of key, but runs from 1 to 9"),
    "early_end": (int32(0, 3, 3, 8, 8), "cu_seqlens_k must run from 0 to the 9 tokens of key, but runs from 0 to 8"),
    "negative": (int32(0, -(2**31), 3, 8, 9), "cu_seqlens_k must not decrease, but got 0 and then -2147483648"),
    "decreasing": (int32(0, 5, 3, 8, 9), "cu_seqlens_k must not decrease, but got 5 and then 3"),
    "far_outside": (int32(0, 2**31 - 1, 3, 8, 9), "max_k must be at least 2147483647 to hold sequence 0"),
    "too_long": (int32(0, 2, 2, 8, 9), "max_k must be at least 6 to hold sequence 2 of cu_seqlens_k, but got 5"),
}
BAD_CALLS = {name: ({"cu_seqlens_k": bad}, ValueError, message) for name, (bad, message) in BAD_OFFSETS.items()} | {
    "int64": ({"cu_seqlens_q": SHORT.offsets("cpu").long()}, TypeError, "cu_seqlens_q must be int32, but got int64"),
    "matrix": ({"cu_seqlens_q": SHORT.offsets("cpu")[None]}, ValueError, "cu_seqlens_q must have 1 dimension"),
    "no_offsets": ({"cu_seqlens_q": int32()}, ValueError, "cu_seqlens_q must have one entry more"),
    "fewer_sequences": ({"cu_seqlens_k": int32(0, 4, 9)}, ValueError, "cu_seqlens_k must have the 5 entries"),
    "elsewhere": ({"cu_seqlens_k": SHORT.offsets("meta")}, ValueError, "cu_seqlens_k is on meta, but query is on cpu"),
    "negative_max": ({"max_q": -1}, ValueError, "max_q must be from 0 to 2\\^31 - 1, but got -1"),
    "huge_max": ({"max_k": 2**31}, ValueError, "max_k must be from 0 to 2\\^31 - 1, but got 2147483648"),
    "one_side": ({"window": [3]}, ValueError, r"window must be \(left, right\).*but got \[3\]"),
    "negative_side": ({"window": [3, -2]}, ValueError, r"window must be \(left, right\).*but got \[3, -2\]"),
    "batched": ({"query": torch.ones(1, 9, 4, 8)}, ValueError, r"query must be \[tokens, heads, E\]"),
    "narrow_key": ({"key": torch.ones(9, 2, 7)}, ValueError, "key must be as wide as query"),
    "short_value": ({"value": torch.ones(8, 2, 8)}, ValueError, "value must have the tokens and heads of key"),
    "uneven_heads": ({"query": torch.ones(9, 3, 8)}, ValueError, "key has 2 heads, which must divide query's 3"),
    "mixed": ({"value": torch.ones(9, 2, 8).half()}, TypeError, "value must be float32 like query, but got float16"),
}


@pytest.mark.parametrize(("change", "error", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_call_is_refused_before_it_draws(change, error, message):
    good = dict(zip(["query", "key", "value"], operands(SHORT, SHORT, "cpu"), strict=True))
    good |= {"cu_seqlens_q": SHORT.offsets("cpu"), "cu_seqlens_k": SHORT.offsets("cpu"), "max_q": 5, "max_k": 5}
    with untouched_generators("cpu"), pytest.raises(error, match=rf"^leanops\.varlen_attention: {message}"):
        leanops.varlen_attention(**good | change, dropout_p=P)


@pytest.mark.parametrize("name", BAD_OFFSETS)
def test_bad_offsets_are_an_error_in_a_graph_and_under_a_transform(name):
    inputs, good, (bad, _) = operands(SHORT, SHORT, "cpu"), SHORT.offsets("cpu"), BAD_OFFSETS[name]

    def call(query, offsets):
        return leanops.varlen_attention(query, *inputs[1:], good, offsets, 5, 5).sum()

    with pytest.raises(ValueError, match=r"leanops\.varlen_attention"):
        make_fx(call)(inputs[0], good.clone())(inputs[0], bad)
    with pytest.raises((ValueError, IndexError, RuntimeError), match=r"varlen_attention|out of (range|bounds)"):
        torch.func.grad(call)(inputs[0], bad)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "dtype"), [("far_outside", "bfloat16"), ("early_end", "bfloat16"), ("too_long", "float32")]
)
def test_bad_offsets_fail_an_assertion_on_a_gpu(name, dtype):
    script = f"""
import contextlib, torch, leanops
x = torch.ones(9, 2, 8, device="cuda", dtype=torch.{dtype})
offsets = torch.tensor({BAD_OFFSETS[name][0].tolist()}, device="cuda", dtype=torch.int32)
with contextlib.suppress(RuntimeError):  # Any later launch may be the first to notice.
    leanops.varlen_attention(x, x, x, offsets, offsets, 5, 5)
try:
    torch.cuda.synchronize()
except RuntimeError as error:
    print(error)
"""
    assert "device-side assert" in run_python("-c", script)
