"""Code around a pattern that fusing must not disturb: `no_grad`, edits in place, float16's range, and strides."""

import copy

import pytest
import torch
from torch.nn import functional as F

import leanops
from formula_blocks import BATCH, HEADS, LENGTH, WIDTH, Formula, results, stock_results
from model_table import transformers
from plans import calls_of, copies_in, joined_gemms_in


def each(**table):
    return pytest.mark.parametrize("function", table.values(), ids=table)


def assert_as_stock(function, device, dtype=torch.bfloat16, scale=1, frozen=()):
    """To 16 bits' rounding, and with `None` for the same gradients."""
    stock = Formula(function).to(device, dtype)
    for name in frozen:
        stock.get_submodule(name).requires_grad_(False)
    converted = leanops.convert(copy.deepcopy(stock), portable=True)
    x = (torch.randn(BATCH, LENGTH, WIDTH) * scale).to(device, dtype)
    for ours, theirs in zip(results(converted, x), stock_results(stock, x), strict=True):
        assert (ours is None) == (theirs is None)
        if theirs is not None:
            assert (ours.double() - theirs.double()).norm() <= 0.05 * theirs.double().norm()
    assert leanops.explain(converted, x.requires_grad_()).fused
    return stock, converted, x


def stopped(function, *inputs):
    with torch.no_grad():
        return function(*inputs)


def stopped_gate(m, x):
    both = F.linear(x, m.wide.weight[: 2 * WIDTH])
    return F.silu(stopped(lambda: both[..., :WIDTH].contiguous())) * both[..., WIDTH:]


def scaled_unseen(m, x):
    y = m.a(x)
    stopped(y.mul_, 2)
    return m.b(y)


@each(
    logits=lambda m, x: F.cross_entropy(stopped(m.a(x).view(-1, WIDTH).float), m.labels) + m.b(x).float().mean(),
    round_trip=lambda m, x: m.b(x) + stopped(m.a(x).float).to(x.dtype),
    norm_result=lambda m, x: m.b(x) * stopped(m.norm(m.a(x)).float),
    norm_weight=lambda m, x: F.rms_norm(m.a(x), [WIDTH], stopped(lambda: 1 + m.w)),
    transposed_weight=lambda m, x: x @ stopped(m.a.weight.t) + m.b(x),
    flattened_gemm=lambda m, x: stopped(m.a(x.view(-1, WIDTH)).view, x.shape) * m.b(x),
    gate=stopped_gate,
    edit=scaled_unseen,
    comparison=lambda m, x: m.a(x) * (m.b(x).sign() != 2),
    detached=lambda m, x: m.a(x) * m.b(x).detach(),
)
def test_gradients_stop_where_the_stock_ones_do(function, device):
    assert_as_stock(function, device)


def test_a_gemm_that_is_only_returned_through_no_grad_gets_no_gradient(device):
    block = leanops.convert(Formula(lambda m, x: (m.a(x), stopped(m.b(x).abs))).to(device))
    block(torch.randn(BATCH, LENGTH, WIDTH, device=device))[0].sum().backward()
    assert (block.a.weight.grad is None, block.b.weight.grad is None) == (False, True)


def base_edited_after_its_cast(m, x):
    base = m.a(x)
    wide = base.float()
    base.relu_()
    return wide + m.up(m.down(m.b(base))).float()


def query_edited_after_its_cast(m, x):
    query, key, value = (layer(x) / 4 for layer in (m.a, m.b, m.c))
    wide = query.float()
    query.neg_()
    return (wide @ key.mT.float()).softmax(-1).to(x.dtype) @ value


def adapter_added_to_its_input(m, x):
    y = m.a(x)
    y += m.b(y) + m.up(m.down(m.drop(y))) * 2
    return y


def branch_added_to_the_input_of_its_norm(m, x):
    y = m.a(x)
    wide = y.float()
    y += m.c((wide * wide.pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt()).to(x.dtype) * m.w)
    return y


def query_edited_after_its_norm(m, x):
    def normed_and_rotated(rows):
        wide = rows.unflatten(-1, (1, WIDTH)).float()
        heads = ((wide * wide.pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt()).to(x.dtype) * m.w).transpose(1, 2)
        first, second = heads.chunk(2, -1)
        return heads * cos + torch.cat([-second, first], -1) * sin

    cos, sin, query = m.cos.repeat(1, 2), m.sin.repeat(1, 2), m.a(x)
    query += m.b((normed_and_rotated(query) * normed_and_rotated(m.c(x))).transpose(1, 2).flatten(2))
    return query


def gate_edited_later(m, x):
    gate = m.a(x)
    product = F.relu(gate) * m.b(x)
    return product, gate.add_(1)


def logits_edited_later(m, x):
    logits = m.a(x)
    return F.cross_entropy(logits.view(-1, WIDTH), m.labels), logits.div_(2)


@each(
    base=base_edited_after_its_cast,
    query=query_edited_after_its_cast,
    adapter=adapter_added_to_its_input,
    norm=branch_added_to_the_input_of_its_norm,
    normed_query=query_edited_after_its_norm,
    gate=gate_edited_later,
    logits=logits_edited_later,
)
def test_a_block_may_edit_what_the_stock_code_has_copied(function, device):
    assert_as_stock(function, device, frozen=["b"])


def test_nothing_is_copied_for_an_edit_if_no_gradient_is_recorded(plans):
    block, x = leanops.convert(Formula(gate_edited_later)), torch.randn(BATCH, LENGTH, WIDTH)
    assert copies_in(calls_of(lambda: block(x), plans))
    with torch.no_grad():
        assert not copies_in(calls_of(lambda: block(x), plans))


def test_a_gate_that_is_kept_in_float32_does_not_overflow_float16(device):
    def function(m, x):
        gate = m.a(x).float()
        return (gate * torch.sigmoid(gate) * m.b(x) / 1000).half()

    assert_as_stock(function, device, torch.float16, scale=150)


def rotated_by_pairs(m, x):
    cos, sin = (table[:, : WIDTH // HEADS // 2] for table in (m.cos, m.sin))
    halves = (layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2).chunk(2, -1) for layer in (m.a, m.b))
    return tuple(torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in halves)


@each(
    rotary=rotated_by_pairs,
    after_rotary=lambda m, x: tuple(heads.sin() for heads in rotated_by_pairs(m, x)),
    adapter=lambda m, x: (x.transpose(0, 1).sin() + m.up(m.down(x.transpose(0, 1))),),
    residual=lambda m, x: (x.transpose(0, 1).sin() + m.drop(m.a(x.transpose(0, 1))),),
    projections=lambda m, x: (m.a(x).transpose(0, 1), m.b(x)),
)
def test_results_have_the_stock_strides(function, device):
    stock, converted, x = assert_as_stock(function, device)
    assert [y.stride() for y in converted(x)] == [y.stride() for y in stock(x)]


def test_a_result_whose_size_depends_on_the_data_is_no_obstacle(plans):
    def function(m, x):
        context = (m.a(x) @ m.b(x).mT).softmax(-1) @ m.c(x)
        return context, (context > 0).nonzero()

    block = leanops.convert(Formula(function))
    assert "attention" in calls_of(lambda: block(torch.randn(BATCH, LENGTH, WIDTH)), plans)


def test_keys_and_values_are_not_copied_on_their_way_to_a_cache(plans):
    class Caching(Formula):
        def forward(self, x, cache):
            keys, values = cache.update(*(layer(x).transpose(0, 1) for layer in (self.a, self.b)), 0)
            return self.c((keys * values).sum(0))

    block, x = Caching(None), torch.randn(BATCH, LENGTH, WIDTH, requires_grad=True)
    block.layer_idx = 0
    leanops.convert(block)
    called = calls_of(lambda: block(x, transformers.DynamicCache()), plans)
    assert joined_gemms_in(plans) == [2]
    assert "aten::contiguous" not in called
