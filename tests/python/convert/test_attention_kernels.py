"""Which kernel converted attention gets, on this device and on one with the facts of a Hopper GPU."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import leanops
from leanops._ops import scaled_dot_product_attention as attention

CPU, HOPPER, TURING = (True, False), (False, True), (False, False)
LENGTH, HEADS, WIDTH = 12, 2, 16


@pytest.mark.parametrize(
    ("device_facts", "dtype", "width", "p", "is_decomposed", "kernel"),
    [
        (CPU, torch.float32, 64, 0.0, False, "torch"),
        (CPU, torch.float32, 64, 0.1, False, "cpu"),
        (CPU, torch.float32, 64, 0.0, True, "cpu"),
        (HOPPER, torch.bfloat16, 64, 0.0, False, "flash"),
        (HOPPER, torch.float16, 128, 0.1, True, "flash"),
        (HOPPER, torch.bfloat16, 136, 0.1, False, "torch"),
        (HOPPER, torch.bfloat16, 20, 0.1, False, "torch"),
        (HOPPER, torch.float32, 64, 0.1, False, "torch"),
        (HOPPER, torch.float32, 64, 1.0, False, "blockwise"),
        (HOPPER, torch.float32, 64, 0.0, True, "blockwise"),
        (TURING, torch.float16, 64, 0.1, False, "torch"),
    ],
)
def test_the_choice_follows_from_facts_alone(device_facts, dtype, width, p, is_decomposed, kernel):
    assert torch.ops.leanops._attention_kernel(*device_facts, dtype, width, width, p, is_decomposed) == kernel


@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION], ids=str)
def test_sdpa_kernel_rules_our_flash_kernels_out_but_for_hand_written_attention(backend):
    with sdpa_kernel(backend):
        kernels = [
            torch.ops.leanops._attention_kernel(*HOPPER, torch.bfloat16, 64, 64, 0.1, each) for each in (False, True)
        ]
    assert kernels == ["torch", "flash"]


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.qkv = attend, nn.Linear(HEADS * WIDTH, 3 * HEADS * WIDTH)
        self.bias = nn.Parameter(torch.randn(1, HEADS, LENGTH, LENGTH))

    def forward(self, x, seen):
        return self.attend(*self.qkv(x).unflatten(-1, (3, HEADS, WIDTH)).permute(2, 0, 3, 1, 4), self.bias, seen)


def inputs(device, dtype):
    """Under left padding, the first queries of the second sample see no key."""
    places = torch.arange(LENGTH, device=device)
    seen = (places >= torch.tensor([0, 5], device=device)[:, None])[:, None, None] & (places <= places[:, None])
    return torch.randn(2, LENGTH, HEADS * WIDTH, device=device).to(dtype).requires_grad_(), seen


def ops_of(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        call()
    return {event.name for event in profile.events()}


@pytest.fixture
def as_on_hopper(monkeypatch):
    monkeypatch.setattr(attention, "device_facts", lambda device: HOPPER)


def by_function(fill):
    return lambda q, k, v, bias, seen: F.scaled_dot_product_attention(q, k, v, torch.where(seen, bias, fill))


def filled(fill):
    return lambda q, k, v, bias, seen: (q @ k.mT / 4 + bias).masked_fill(~seen, fill).softmax(-1) @ v


def added(fill):
    return lambda q, k, v, bias, seen: (q @ k.mT / 4 + torch.where(seen, bias, fill)).softmax(-1) @ v


@pytest.mark.parametrize("spelling", [by_function, filled, added])
@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo(torch.bfloat16).min, -math.inf])
def test_the_graph_of_a_gpu_gives_stocks_values_where_a_query_sees_only_the_fill(spelling, fill, as_on_hopper, device):
    stock = Attention(spelling(fill)).to(device, torch.bfloat16)
    ours, arguments = leanops.convert(copy.deepcopy(stock)), inputs(device, torch.bfloat16)
    with sdpa_kernel(SDPBackend.MATH):  # Torch's fused kernels differ among themselves on such rows.
        expected = stock(*arguments)
    torch.testing.assert_close(ours(*arguments), expected, atol=0.03, rtol=0.03, equal_nan=True)
    assert any("attention" in line.what for line in leanops.explain(ours, *arguments).fused)


def test_float32_attention_that_is_written_out_stays_stock_on_a_gpu(as_on_hopper):
    report = leanops.explain(leanops.convert(Attention(filled(-1e9))), *inputs("cpu", torch.float32))
    assert not any("attention" in line.what for line in report.fused)


def test_autocast_does_not_round_a_float32_bias(device):
    stock = Attention(added(torch.finfo(torch.float32).min)).to(device)
    ours, arguments = leanops.convert(copy.deepcopy(stock)), inputs(device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(ours(*arguments), stock(*arguments), atol=0.03, rtol=0.03)
        assert any("attention" in line.what for line in leanops.explain(ours, *arguments).fused)


def test_hand_written_attention_keeps_second_derivatives_and_edits(device):
    stock = Attention(filled(-1e9)).to(device, torch.float64)
    (x, seen), results = inputs(device, torch.float64), []
    for model in stock, leanops.convert(copy.deepcopy(stock)):
        (slope,) = torch.autograd.grad(model(x, seen).mul_(2).sin().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), list(model.parameters())))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kind", ["block", "layer"])
def test_sdpa_kernel_is_obeyed_after_a_first_call(kind, device):
    x, seen = inputs(device, torch.bfloat16)
    if kind == "block":
        model, arguments = Attention(lambda q, k, v, *_: F.scaled_dot_product_attention(q, k, v)), (x, seen)
    else:
        model, arguments = nn.TransformerEncoderLayer(HEADS * WIDTH, HEADS, 64, 0.0, batch_first=True), (x,)
    model, math_kernel = leanops.convert(model.to(device, torch.bfloat16)), "aten::_scaled_dot_product_attention_math"
    assert math_kernel not in ops_of(lambda: model(*arguments))
    with sdpa_kernel(SDPBackend.MATH):
        assert math_kernel in ops_of(lambda: model(*arguments))
    assert math_kernel not in ops_of(lambda: model(*arguments))


@pytest.mark.cuda
def test_under_the_math_kernel_a_key_still_gives_its_mask():
    query, key, value = torch.randn(3, 2, 2, 40, 32, device="cuda").bfloat16()
    options = {"dropout_p": 0.3, "dropout_key": leanops.new_key()}
    expected = leanops.scaled_dot_product_attention(query, key, value, **options)
    with sdpa_kernel(SDPBackend.MATH):
        assert "aten::softmax" in ops_of(lambda: leanops.scaled_dot_product_attention(query, key, value, **options))
        actual = leanops.scaled_dot_product_attention(query, key, value, **options)
    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0.03)
