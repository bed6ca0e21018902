"""A pattern matches only what it can prove: an unknown call, a cast that rounds or a tiny term ends the match."""

import copy
import dataclasses
import math

import pytest
import torch
from torch.nn import functional as F

import leanops
from formula_blocks import BATCH, HEADS, LENGTH, WIDTH, Formula, results, stock_results
from leanops._convert.patterns.ir import steps


def each(**table):
    return pytest.mark.parametrize("function", table.values(), ids=table)


def pair(function, device="cpu", dtype=torch.float32):
    stock = Formula(function)
    stock.one_row = torch.nn.Parameter(torch.randn(1, WIDTH))
    stock.to(device, dtype)
    return leanops.convert(copy.deepcopy(stock), portable=True), stock


def fused_in(block, *inputs):
    return [line.what for line in leanops.explain(block, *inputs).fused]


def read_before(write):
    def function(m, x):
        early = F.linear(x, m.a.weight, m.cos.view(-1)[:WIDTH])
        write(m.cos.view(-1)[:WIDTH], x.detach().flatten(0, 1))
        return F.gelu(early)

    return function


def windows(m, x):
    q, k = m.a(x), m.b(x)
    return q[:, 1:] * k.as_strided((BATCH, LENGTH - 1, WIDTH), (LENGTH * WIDTH, WIDTH, 1), WIDTH)


def draw_between(m, x):
    dropped = m.drop(m.a(x))
    noise = torch.randn(WIDTH, dtype=x.dtype)
    return (dropped + x) * noise.to(x.device)


def unused_draw(m, x):
    torch.randn(3)
    return m.drop(m.a(x))


def complex_view(m, x):
    return torch.view_as_complex(m.a(x).unflatten(-1, (-1, 2))).abs().sum() * F.linear(x, m.one_row)


def sizes_swapped(m, x):
    rows = m.wide(x).view(x.size(1), x.size(0), 3, HEADS, -1)
    q, k, v = rows.permute(2, 1, 3, 0, 4)
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.25)


@each(
    batch_norm=read_before(lambda mean, rows: F.batch_norm(rows + 5, mean, torch.ones_like(mean), training=True)),
    instance_norm=read_before(lambda mean, rows: F.instance_norm(rows.T[None] + 5, mean, torch.ones_like(mean))),
    out=read_before(lambda mean, rows: torch.mean(rows, 0, out=mean)),
    as_strided=windows,
    bytes=lambda m, x: m.a(x) * m.b(x).sin() * (m.c(x).detach().view(torch.int32)[..., 1::2] > 0),
    draw_between=draw_between,
    unused_draw=unused_draw,
    complex_view=complex_view,
)
def test_a_call_with_other_effects_keeps_them(function, device):
    (converted, stock), x = pair(function, device, torch.float64), torch.randn(BATCH, LENGTH, WIDTH).double().to(device)
    for _ in range(3):
        torch.testing.assert_close(results(converted, x), stock_results(stock, x))
    assert fused_in(converted, x)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def heads_of(m, x):
    return (f(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in (m.a, m.b, m.c))


def cos_edited_between(m, x):
    q, k, _ = heads_of(m, x)
    before = m.cos * 2
    m.cos.add_(1)
    return rotated(q, before, m.sin) * rotated(k, m.cos * 2, m.sin)


def key_edited_after_its_repeat(m, x):
    q, k, v = heads_of(m, x)
    repeated = [each[:, :1].repeat_interleave(HEADS, 1) for each in (k, v)]
    k.neg_()
    return F.scaled_dot_product_attention(q, *repeated, dropout_p=0.25)


def halves_edited_after_their_copies(m, x):
    both = m.wide(x)
    gate, up = (each.contiguous() for each in both.chunk(2, -1))
    both.neg_()
    return F.silu(gate) * up


@each(cos=cos_edited_between, key=key_edited_after_its_repeat, halves=halves_edited_after_their_copies)
def test_no_read_moves_past_an_edit(function):
    (converted, stock), x = pair(function, dtype=torch.float64), torch.randn(BATCH, LENGTH, WIDTH).double()
    for _ in range(3):
        torch.testing.assert_close(results(converted, x), stock_results(stock, x))


def test_an_unknown_call_leaves_the_patterns_before_it_fused():
    def function(m, x):
        q, k, v = heads_of(m, x)
        q, k = (rotated(each, m.cos, m.sin) for each in (q, k))
        return torch.digamma(F.scaled_dot_product_attention(q, k, v, dropout_p=0.25).exp())

    assert "rotary + attention" in fused_in(pair(function)[0], torch.randn(BATCH, LENGTH, WIDTH))


def test_a_draw_in_memory_order_sees_stocks_strides():
    def function(m, x):
        y = F.rms_norm(x.transpose(0, 1), [WIDTH], m.w)
        return y + torch.randn_like(y)

    (converted, stock), x = pair(function), torch.randn(BATCH, LENGTH, WIDTH)
    torch.testing.assert_close(results(converted, x), results(stock, x), rtol=1e-4, atol=1e-4)


@each(invert=lambda mask: ~mask, both=lambda mask: ~mask & ~mask, either=lambda mask: ~mask | (mask ^ mask))
def test_an_operator_on_a_mask_is_no_edit(function):
    def attention(m, x):
        scores = (m.a(x) @ m.b(x).mT).masked_fill(function(m.later.logical_not()), -math.inf)
        return F.dropout(scores.softmax(-1), 0.1) @ m.c(x)

    assert "attention" in fused_in(pair(attention)[0], torch.randn(BATCH, LENGTH, WIDTH))


def rms_unit(x):
    return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()


@each(
    gemm=lambda m, x, cast: cast(m.a(x)),
    activation=lambda m, x, cast: cast(F.gelu(m.a(x))),
    formula=lambda m, x, cast: cast((z := m.a(x)) * z.sigmoid()),
    norm=lambda m, x, cast: cast(m.norm(x)),
    hand_written_norm=lambda m, x, cast: cast(rms_unit(x) * m.w),
    gate=lambda m, x, cast: cast(F.silu(m.a(x)) * m.b(x)),
    before_a_residual=lambda m, x, cast: cast(m.a(x)) + x * 0,
    promoted_by_a_residual=lambda m, x, _: m.a(x).bfloat16() + x * 0,
    before_a_weight=lambda m, x, cast: cast(rms_unit(x)) * (m.w * 0 + 2),
    adapter=lambda m, x, cast: x * 0 + cast(m.up(m.down(x))) * 2,
)
def test_a_cast_that_rounds_is_kept(function, device):
    converted, _ = pair(lambda m, x: function(m, x, lambda y: y.bfloat16().float()), device)
    y = converted(torch.randn(BATCH, LENGTH, WIDTH, device=device))
    assert torch.equal(y, y.bfloat16().float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@each(
    bias=lambda m, x, big: m.a(x).float() + big,
    promoted=lambda m, x, big: F.linear(x, m.a.weight) + big,
    activation=lambda m, x, big: F.relu(F.linear(x, m.a.weight).float() + big),
    adapter=lambda m, x, big: (
        (m.a(x) * 0 + 4096).float() + F.linear(F.linear(x.float(), big[None] / 1e5), big[:, None] / 1e5)
    ),
)
def test_a_sum_in_float32_keeps_its_range_and_precision(function, dtype, device):
    converted, stock = pair(lambda m, x: function(m, x, x.new_full([WIDTH], 1e5, dtype=torch.float32)), device, dtype)
    x = torch.randn(BATCH, LENGTH, WIDTH).to(device, dtype)
    torch.testing.assert_close(converted(x), stock(x), rtol=0, atol=0.1)


@each(
    keyword=lambda m, x: m.a(x * x.square().mean(-1, keepdim=True).add(other=1e-12).rsqrt()),
    subtracted=lambda m, x: m.a(x * (x.square().mean(-1, keepdim=True) - -1e-12).rsqrt()),
    scaled=lambda m, x: m.a(x * torch.add(x.square().mean(-1, keepdim=True), 1, alpha=1e-12).rsqrt()),
    after_a_norm=lambda m, x: m.a(x) + (rms_unit(x) - -1e-9).sign(),
    after_an_activation=lambda m, x: m.a(x) + (x * x.sigmoid() + 1e-9).sign(),
)
def test_a_tiny_term_is_kept(function, device):
    (converted, stock), x = pair(function, device), torch.randn(BATCH, LENGTH, WIDTH, device=device)
    x[0, 0] = 0
    torch.testing.assert_close(converted(x), stock(x), rtol=1e-4, atol=1e-4)


def test_an_offset_that_is_an_argument_is_followed():
    class Halves(Formula):
        def forward(self, x, start):
            both = self.wide(x)
            return F.silu(both.narrow(-1, start - 2, 24)) * both.narrow(-1, 26 - start, 24)

    stock, x = Halves(None), torch.randn(BATCH, LENGTH, WIDTH)
    converted = leanops.convert(copy.deepcopy(stock))
    for start in (7, 2, 26, 9):
        torch.testing.assert_close(converted(x, start), stock(x, start))


def test_sizes_that_coincide_at_capture_are_told_apart():
    converted, stock = pair(sizes_swapped, dtype=torch.float64)
    for batch, length in ((2, 3), (4, 4), (3, 5)):
        x = torch.randn(batch, length, WIDTH, dtype=torch.float64)
        torch.testing.assert_close(results(converted, x), stock_results(stock, x))


def test_a_step_must_declare_its_effects():
    @dataclasses.dataclass(frozen=True)
    class Undeclared(steps.Step):
        x: object

    with pytest.raises(TypeError, match="effects"):
        Undeclared(None)


@pytest.mark.parametrize(
    ("function", "kind"),
    [(lambda m, x: m.a(x) @ x.mT, "matmul"), (lambda m, x: F.conv1d(m.a(x), m.table), "convolution")],
)
def test_a_costly_call_that_stays_stock_is_explained(function, kind):
    report = leanops.explain(pair(function)[0], torch.randn(BATCH, LENGTH, WIDTH))
    assert any(line.what.startswith(kind) for line in report.stock)
