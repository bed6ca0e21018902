"""The masks of hand-written attention, in our kernels: a finite fill, a rounded bias, and rows that see no key."""

import math

import pytest
import torch

import leanops
from agreement import assert_rows_round_from, leaves, random_like
from leanops._plans import Dropout, Masking
from plans import attention

pytestmark = pytest.mark.cpu_kernel

LOWEST = torch.finfo(torch.bfloat16).min


def operands(length, width, device, dtype):
    """Causal, and the second sample is padded on the left by more than a tile, so its first queries see nothing."""
    query, key, value = torch.randn(3, 2, 2, length, width, device=device).to(dtype)
    places = torch.arange(length, device=device)
    seen = (places >= torch.tensor([0, length // 2], device=device)[:, None])[:, None, None] & (
        places <= places[:, None]
    )
    return query, key, value, torch.randn(1, 2, length, length, device=device), seen


def ours(query, key, value, bias, seen, fill, p=0.0, dropout_key=None):
    masks = (seen, None) if bias is None else (bias, seen)
    fill = None if fill == -math.inf else fill
    return attention(query, key, value, *masks, Dropout(p, dropout_key), masking=Masking(fill, is_decomposed=True))


def by_hand(query, key, value, bias, seen, fill, p=0.0, dropout_key=None):
    scores = query @ key.mT / math.sqrt(query.size(-1)) + (0 if bias is None else bias)
    return leanops.dropout(scores.masked_fill(~seen, fill).softmax(-1), p, key=dropout_key) @ value


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("length", "width"), [(7, 8), (150, 64), (200, 128)])
@pytest.mark.parametrize("fill", [0.0, -3.0, -1e4, LOWEST])
@pytest.mark.parametrize(("has_bias", "p"), [(False, 0.0), (True, 0.0), (True, 0.2)])
def test_a_finite_fill_has_a_weight_and_no_gradient(dtype, length, width, fill, has_bias, p, device):
    *inputs, seen = operands(length, width, device, dtype)
    inputs, key = inputs[: 3 + has_bias], leanops.new_key()
    results = []
    for call, tensors in (ours, leaves(inputs)), (by_hand, leaves(each.double() for each in inputs)):
        output = call(*tensors, *[None] * (not has_bias), seen, fill, p, key)
        (upstream,) = random_like([output.to(dtype)])
        results.append([output, *torch.autograd.grad(output, tensors, upstream.to(output))])
    for name, actual, exact in zip(["output", "query", "key", "value", "bias"], *results, strict=False):
        # A query that sees one key has a gradient of zero. Flash kernels get it as the difference of two rounded sums.
        terms = 2 if name == "query" and device == "cuda" else 1
        roundings = 64 if dtype == torch.float32 else 4
        assert_rows_round_from(actual, exact, name, dtype=dtype, roundings=roundings, terms=terms)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("length", [7, 150])
def test_a_query_that_sees_no_key_gets_nan_and_spoils_no_other_gradient(dtype, length, device):
    query, key, value, _, seen = operands(length, 64, device, dtype)
    blind, results = ~seen.any(-1, keepdim=True), []
    for call, (q, k) in (ours, leaves([query, key])), (by_hand, leaves([query.double(), key.double()])):
        output = call(q, k, value.to(q), None, seen, -math.inf)
        assert torch.equal(output.isnan(), blind.expand_as(output))
        output = output.masked_fill(blind, 0)
        results.append([output, *torch.autograd.grad(output, [q, k], random_like([query])[0].to(output))])
    for actual, exact in zip(*results, strict=True):
        assert_rows_round_from(actual, exact, roundings=64 if dtype == torch.float32 else 4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_sum_with_a_16_bit_bias_is_rounded(dtype, device):
    query, key, value, _, seen = operands(100, 16, device, dtype)
    bias = torch.zeros(seen.shape, device=device, dtype=dtype).masked_fill(~seen, -30000)
    output = attention(query, key, value, bias, masking=Masking(is_decomposed=True))
    # There the scores are lost in the sum, so every key weighs the same.
    torch.testing.assert_close(output[1, :, 0], value[1].double().mean(-2).to(dtype), atol=0.01, rtol=0.01)
    torch.testing.assert_close(output, (query @ key.mT / 4 + bias).softmax(-1) @ value, atol=0.03, rtol=0.03)


@pytest.mark.parametrize("fill", [-math.inf, -1e9])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_nan_in_a_hidden_key_does_not_reach_the_output(fill, has_bias, device):
    query, key, value, bias, _ = operands(70, 16, device, torch.bfloat16)
    seen, bias = torch.arange(70, device=device) % 9 != 5, bias if has_bias else None
    expected = ours(query, key, value, bias, seen, fill)
    assert torch.equal(ours(query, key.masked_fill(~seen[:, None], math.nan), value, bias, seen, fill), expected)


def test_second_and_forward_derivatives_know_the_fill():
    *inputs, seen = operands(5, 4, "cpu", torch.float64)
    inputs = leaves(each.double() for each in inputs)
    assert torch.autograd.gradcheck(lambda *xs: ours(*xs, seen, -2.0), inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda *xs: ours(*xs, seen, -2.0), inputs, fast_mode=True)
