"""Calls that Hypothesis puts together: any row, shape, dtype, layout, key, rate and window at once."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import leanops
from agreement import assert_agrees, assert_identical
from layouts import laid_out
from op_table import DTYPES, PREDICTABLE, reference_mask

pytestmark = pytest.mark.cpu_kernel

sizes = st.sampled_from([1, 2, 3, 5, 8, 9, 16, 24])
keys = st.tuples(*[st.integers(-(2**63), 2**63 - 1)] * 2)


@st.composite
def windows(draw, shape):
    margins = st.sampled_from([0, 1, 5, 8, 1000])
    offset = [draw(margins) for _ in shape]
    size = [start + length + draw(margins) for start, length in zip(offset, shape, strict=True)]
    return draw(st.sampled_from([{}, {"global_size": size, "global_offset": offset}]))


def rearranged(draw, tensor):
    return laid_out(
        tensor,
        draw(st.permutations(range(tensor.dim()))),
        step=draw(st.sampled_from([1, 1, 2])),
        padding=draw(st.lists(st.sampled_from([0, 1, 8]), max_size=2)),
        offset=draw(st.sampled_from([0, 1, 8])),
    )


@pytest.mark.parametrize("op", sorted({row.op for row in PREDICTABLE}))
@given(data=st.data())
def test_any_call_agrees_with_float64(op, device, data):
    draw = data.draw
    row = draw(st.sampled_from([row for row in PREDICTABLE if row.op == op]))
    shape = draw(st.lists(sizes, min_size=row.ranks.start, max_size=4))
    if op == "lora_linear":  # In a narrower row the terms may all cancel. test_lora_linear.py has a bound for that.
        shape[-1] = max(shape[-1], 3)
    if row.drops:
        key = torch.tensor(draw(keys), device=draw(st.sampled_from(["cpu", device])))
        window = draw(windows(row.mask_shape(shape))) if row.takes_window else {}
        row = row.keyed(key).but(p=draw(st.floats(0.01, 0.6)), **window)
    usual = draw(st.sampled_from(DTYPES))
    dtypes = st.just(usual) | st.sampled_from(DTYPES)
    inputs = [
        rearranged(draw, tensor.to(usual if name in row.factors else draw(dtypes)))
        for name, tensor in zip(row.inputs, row.sample(shape, device=device), strict=True)
    ]
    assert_agrees(row, inputs, upstream=lambda grads: [rearranged(draw, grad) for grad in grads])


@settings(max_examples=100)
@given(shape=st.lists(sizes, min_size=1, max_size=4), p=st.floats(0, 1), key=keys, data=st.data())
def test_any_mask_is_numpys_and_is_what_dropout_applies(device, shape, p, key, data):
    shared_dims = data.draw(st.lists(st.integers(0, len(shape) - 1), unique=True))
    window = {"shared_dims": shared_dims, **data.draw(windows(shape))}
    key = torch.tensor(key, device=device)
    expected = reference_mask(shape, p, key, **window).to(device)
    ones = rearranged(data.draw, torch.ones(shape, device=device))
    assert_identical(leanops.dropout_mask(shape, p, key, **window), expected)
    assert_identical(leanops.dropout(ones, p, key=key, **window) != 0, expected)
