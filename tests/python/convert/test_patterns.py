"""Each pattern in several spellings, and its near misses, against the stock code in float64 with our masks."""

import copy
import math

import pytest
import torch
from torch.nn import functional as F

import leanops
from formula_blocks import BATCH, HEADS, LENGTH, WIDTH, Formula, P, results, stock_results
from plans import calls_of, names_of


def fused_in(function, device):
    """Holds the converted block to the stock one, and gives what it fused."""
    stock = Formula(function).to(device, torch.float64)
    converted = leanops.convert(copy.deepcopy(stock), portable=True)
    x = torch.randn(BATCH, LENGTH, WIDTH, dtype=torch.float64).to(device)
    torch.testing.assert_close(results(converted, x), stock_results(stock, x), rtol=2e-6, atol=2e-6)
    report = leanops.explain(converted, x.requires_grad_())
    assert not [line for line in report.stock if "could not be captured" in line.what]
    return sorted(line.what for line in report.fused for _ in range(line.calls))


def cases(**table):
    return pytest.mark.parametrize(("function", "expected"), table.values(), ids=table)


def gelu_by_tanh(z, cubic=0.044715):
    return 0.5 * z * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (z + cubic * torch.pow(z, 3.0))))


def gelu_whose_gate_is_read(m, x):
    z = m.a(x)
    gate = 1 + torch.erf(z / math.sqrt(2))
    return 0.5 * z * gate, gate


def edited_between(m, x):
    y = x.sin()
    z = m.a(y.clone())
    residual = y * 1
    branch = m.drop(z)
    residual.mul_(2)
    return branch + residual


def input_edited_after_its_gemm(m, x):
    y = x.detach().clone()
    z = F.linear(y, m.a.weight.detach())
    y.add_(1)
    return F.gelu(z) * x + y


def added_in_place(m, x):
    z = m.drop(m.a(x))
    z += x
    return m.norm(z)


def edited_through_a_view(m, x):
    z = m.a(x)
    z[:, 0].mul_(3)
    return F.gelu(z)


def parallel_branches(m, x):
    first, second = m.drop(m.a(x)), m.drop(m.b(x.sin()))
    return (first + x) + second


@cases(
    linear=(lambda m, x: m.a(x), ["GEMM + bias"]),
    matmul=(lambda m, x: F.relu(x @ m.a.weight + m.w), ["GEMM + bias + relu"]),
    transposed=(lambda m, x: F.silu(torch.matmul(x, m.a.weight.T)), ["GEMM + silu"]),
    conv1d=(
        lambda m, x: x + m.drop(torch.addmm(m.w, x.view(-1, WIDTH), m.a.weight).view(x.shape)),
        ["GEMM + bias + dropout + residual"],
    ),
    whole_epilogue=(lambda m, x: m.drop(F.gelu(m.a(x))) + x, ["GEMM + bias + gelu + dropout + residual"]),
    relu_in_place=(lambda m, x: m.drop(F.relu(m.a(x), inplace=True)), ["GEMM + bias + relu + dropout"]),
    post_norm=(lambda m, x: m.norm(x + m.drop(m.a(x))), ["GEMM + bias + dropout + residual + layer norm"]),
    pre_norm=(lambda m, x: x + m.drop(m.a(m.norm(x))), ["layer norm", "GEMM + bias + dropout + residual"]),
    pre_norm_whose_input_is_read_too=(
        lambda m, x: (x + m.a(y := m.norm(x)), x + m.drop(y), x.sin()),
        ["dropout + residual", "layer norm", "GEMM + bias + residual"],
    ),
    sum_is_read_too=(
        lambda m, x: (m.norm(total := x + m.drop(x.sin())), total),
        ["dropout + residual", "layer norm"],
    ),
    sum_is_added_to_too=(
        lambda m, x: m.norm(total := x + m.drop(x.sin())) * total,
        ["dropout + residual + layer norm"],
    ),
    added_in_place=(added_in_place, ["GEMM + bias + dropout + residual + layer norm"]),
    projections=(lambda m, x: m.a(x) * m.b(x).view(BATCH, -1).view(x.shape) - m.c(x), ["3 GEMMs as one"]),
    dropout_before_activation=(lambda m, x: F.gelu(m.drop(m.a(x))), ["gelu", "GEMM + bias + dropout"]),
    gemm_is_read_again=(lambda m, x: F.gelu(z := m.a(x)) - z, ["gelu", "GEMM + bias"]),
    added_to_itself=(lambda m, x: (z := m.drop(m.a(x))) + z, ["GEMM + bias + dropout"]),
    scaled_residual=(lambda m, x: torch.add(m.a(x), x, alpha=2), ["GEMM + bias"]),
    broadcast_residual=(lambda m, x: m.a(x) + x[:, :1], ["GEMM + bias"]),
    edited_between=(edited_between, ["GEMM + bias + dropout"]),
    input_edited=(input_edited_after_its_gemm, ["gelu gate", "GEMM"]),
    edited_through_a_view=(edited_through_a_view, ["gelu", "GEMM + bias"]),
    draws_keep_their_order=(parallel_branches, ["GEMM + bias + dropout", "GEMM + bias + dropout + residual"]),
)
def test_linear_epilogues(function, expected, device):
    assert fused_in(function, device) == sorted(expected)


@cases(
    by_tanh=(lambda m, x: gelu_by_tanh(m.a(x)), "GEMM + bias + gelu_tanh"),
    factored=(
        lambda m, x: (z := m.a(x)) * 0.5 * (1.0 + torch.tanh(z * 0.7978845608 * (1.0 + 0.044715 * z * z))),
        "GEMM + bias + gelu_tanh",
    ),
    by_erf=(lambda m, x: (z := m.a(x)) * 0.5 * (1.0 + torch.erf(z / math.sqrt(2.0))), "GEMM + bias + gelu"),
    by_sigmoid=(lambda m, x: (z := m.a(x)) * z.sigmoid(), "GEMM + bias + silu"),
    by_exp=(lambda m, x: (z := m.a(x)) / (1 + (-z).exp()), "GEMM + bias + silu"),
    another_constant=(lambda m, x: gelu_by_tanh(m.a(x), cubic=0.0447), "GEMM + bias"),
    quick_gelu=(lambda m, x: (z := m.a(x)) * torch.sigmoid(1.702 * z), "GEMM + bias"),
    clamped=(lambda m, x: (z := m.a(x) * 9) * z.clamp(max=9).sigmoid(), "GEMM + bias"),
    detached=(lambda m, x: (z := m.a(x)) * z.detach().sigmoid(), "GEMM + bias"),
    read_again=(gelu_whose_gate_is_read, "GEMM + bias"),
)
def test_activations(function, expected, device):
    assert fused_in(function, device) == [expected]


def unit(x, dim=-1, eps=1e-3):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


def decomposed_layer_norm(m, x):
    centred = x - x.mean(-1, keepdim=True)
    return m.w * (centred / torch.sqrt(centred.square().mean(-1, keepdim=True) + 1e-3)) + m.v


def norm_whose_variance_is_read(m, x):
    variance = x.square().mean(-1, keepdim=True)
    return m.w * x * (variance + 1e-3).rsqrt() + variance.sin()


def layer_norm_by_var(m, x, **options):
    return (x - x.mean(2, keepdim=True)) / (x.var(2, keepdim=True, **options) + 1e-3).sqrt() * m.w + m.v


@cases(
    torchs_rms=(lambda m, x: F.rms_norm(x, [WIDTH], m.w), ["rms norm"]),
    no_weight=(lambda m, x: F.layer_norm(x, (WIDTH,), eps=0.1), ["layer norm"]),
    transposed=(lambda m, x: m.norm(x.transpose(0, 1)).view(-1), ["layer norm"]),
    llamas=(lambda m, x: m.w * unit(x), ["rms norm"]),
    gemmas=(lambda m, x: unit(x) * (1.0 + m.w), ["rms norm"]),
    by_a_sum=(lambda m, x: x / ((x * x).sum(-1, keepdim=True) / WIDTH + 1e-3) ** 0.5 * m.w, ["rms norm"]),
    decomposed_layer_norm=(decomposed_layer_norm, ["layer norm"]),
    by_var=(lambda m, x: layer_norm_by_var(m, x, unbiased=False), ["layer norm"]),
    after_a_sum=(lambda m, x: m.w * unit(x + m.a(x)), ["GEMM + bias + residual + rms norm"]),
    unbiased_variance=(layer_norm_by_var, []),
    eps_outside_the_root=(lambda m, x: m.w * x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6), []),
    another_dimension=(lambda m, x: m.w * unit(x, dim=1), []),
    two_dimensions=(lambda m, x: F.layer_norm(x, (LENGTH, WIDTH)), []),
    read_again=(norm_whose_variance_is_read, []),
)
def test_norms(function, expected, device):
    assert fused_in(function, device) == sorted(expected)


def heads(x):
    return x.view(BATCH, LENGTH, HEADS, -1).transpose(1, 2)


def joined(x):
    return x.transpose(1, 2).contiguous().view(BATCH, LENGTH, WIDTH)


def attend(q, k, v, **options):
    return joined(F.scaled_dot_product_attention(q, k, v, dropout_p=P, **options))


def decomposed(m, x, edit=lambda m, scores: scores, after=lambda m, weights: m.drop(weights)):
    q, k, v = map(heads, m.wide(x).chunk(3, -1))
    return joined(after(m, edit(m, q @ k.transpose(-1, -2) / 3).softmax(-1)) @ v)


def decomposed_with_folded_heads(m, x):
    q, k, v = (heads(each).reshape(BATCH * HEADS, LENGTH, -1) for each in (m.a(x) * 0.3, m.b(x), m.c(x)))
    scores = torch.bmm(q, k.transpose(1, 2)).view(BATCH, HEADS, LENGTH, LENGTH) + m.table
    weights = m.drop(F.softmax(scores.view(BATCH * HEADS, LENGTH, LENGTH), dim=-1))
    return joined(torch.bmm(weights, v).view(BATCH, HEADS, LENGTH, -1))


def with_least_numbers(m, scores):
    return scores + ~m.later * torch.tensor(torch.finfo(scores.dtype).min, dtype=scores.dtype)


def by_einsum(m, x):
    q, k, v = m.wide(x).view(BATCH, LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4).unbind(0)
    weights = m.drop((torch.einsum("bhid,bhjd->bhij", q, k) * 0.2).softmax(-1))
    return joined(torch.einsum("bhij,bhjd->bhid", weights, v))


def by_einsum_with_length_first(m, x):
    q, k, v = m.wide(x).view(BATCH, LENGTH, 3, HEADS, -1).unbind(2)
    weights = m.drop((torch.einsum("bihd,bjhd->bhij", q, k) * 0.2).softmax(-1))
    return torch.einsum("bhij,bjhd->bihd", weights, v).reshape(x.shape)


def with_repeated_keys(m, x):
    q, k, v = (each.unflatten(-1, (-1, 4)).transpose(1, 2) for each in m.wide(x).split([32, 8, 8], -1))
    return F.scaled_dot_product_attention(q, k.repeat_interleave(4, 1), v.repeat_interleave(4, dim=1), dropout_p=P)


def returns_its_weights(m, x):
    q, k, v = map(heads, m.wide(x).chunk(3, -1))
    weights = m.drop((q @ k.mT).softmax(-1))
    return joined(weights @ v), weights


def interleaved_heads(m, x):
    return attend(*m.wide(x).view(BATCH, LENGTH, HEADS, -1).transpose(1, 2).chunk(3, -1))


ATTENTION = {
    "separate": (lambda m, x: attend(heads(m.a(x)), heads(m.b(x)), heads(m.c(x)), is_causal=True), True),
    "out_of_order": (lambda m, x: (lambda k, v, q: attend(q, k, v))(*(heads(f(x)) for f in (m.a, m.b, m.c))), True),
    "scaled_query": (lambda m, x: attend(heads(m.a(x) * 0.5), heads(m.b(x)), heads(m.c(x)), scale=0.7), True),
    "fused_qkv": (lambda m, x: attend(*map(heads, m.wide(x).split(WIDTH, 2)), attn_mask=m.table), True),
    "fused_qkv_backwards": (lambda m, x: attend(*map(heads, m.wide(x).split(WIDTH, 2)[::-1])), True),
    "interleaved_heads": (interleaved_heads, True),
    "decomposed": (decomposed, True),
    "biased_then_scaled": (lambda m, x: decomposed(m, x, lambda m, s: (s + m.table) * 0.5 + m.table.sin()), True),
    "hidden": (lambda m, x: decomposed(m, x, lambda m, s: s.masked_fill(m.later, -math.inf)), True),
    "a_row_sees_nothing": (lambda m, x: decomposed(m, x, lambda m, s: (s + m.table).masked_fill(~m.later, -1e9)), True),
    "a_row_is_all_the_least_number": (lambda m, x: decomposed(m, x, with_least_numbers, lambda m, w: w), True),
    "folded_heads": (decomposed_with_folded_heads, True),
    "einsum": (by_einsum, True),
    "einsum_with_length_first": (by_einsum_with_length_first, True),
    "repeated_keys": (with_repeated_keys, True),
    "weak_fill": (lambda m, x: decomposed(m, x, lambda m, s: s.masked_fill(m.later, -3)), True),
    "positive_fill": (lambda m, x: decomposed(m, x, lambda m, s: s.masked_fill(m.later, 3)), False),
    "soft_cap": (lambda m, x: decomposed(m, x, lambda m, s: s.tanh()), False),
    "weights_edited": (lambda m, x: decomposed(m, x, after=lambda m, w: w * m.table), False),
    "weights_read_again": (returns_its_weights, False),
}


@cases(**ATTENTION)
def test_attention(function, expected):
    assert ("attention" in fused_in(function, "cpu")) == expected


def test_a_softmax_over_the_queries_is_no_attention(device):
    def function(m, x):
        return joined((heads(x) @ heads(m.a(x)).mT).softmax(-2) @ heads(x))

    assert fused_in(function, device) == ["GEMM + bias"]


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def rotate_pairs(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def with_cos_sin(rotate, edit):
    def function(m, x):
        cos, sin = edit(m.cos), edit(m.sin)
        return rotate(heads(x), cos, sin) * rotate(heads(x.sin())[:, :1], cos, sin)

    return function


def by_halves(x, cos, sin):
    return x * cos + rotate_half(x) * sin


def on_first_channels(x, cos, sin):
    return torch.cat([by_halves(x[..., :4], cos, sin), x[..., 4:]], -1)


def by_pairs(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def on_query_and_key(rotate):
    """For heads after the length."""

    def function(m, x):
        query, key = (each.unflatten(-1, (HEADS, -1)) for each in (x, x.sin()))
        return rotate(m, query) * rotate(m, key)

    return function


def by_stacked_pairs(m, x):
    pairs, table = x.reshape(*x.shape[:-1], -1, 2), m.cos[: x.size(1)]
    table = table.view(1, pairs.size(1), 1, pairs.size(3), 2)
    real = pairs[..., 0] * table[..., 0] - pairs[..., 1] * table[..., 1]
    return torch.stack([real, pairs[..., 1] * table[..., 0] + pairs[..., 0] * table[..., 1]], -1).flatten(3)


def by_complex_numbers(m, x):
    table = torch.view_as_complex(m.cos.view(LENGTH, -1, 2))[:, None]
    return torch.view_as_real(torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2)) * table).flatten(3)


def with_a_negated_sin(m, x):
    (first, second), cos, sin = x.chunk(2, -1), m.cos[:, None, :4], m.sin[:, None, :4]
    return torch.cat([first * cos + second * (-sin), second * cos + first * sin], -1)


def with_pairs_reshaped(m, x):
    return x * m.cos[:, None] + torch.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) * m.sin[:, None]


def with_heads_and_length_mixed(m, x):
    mixed = x.reshape(BATCH, HEADS, LENGTH, -1).flip(1).reshape(x.shape)
    return x * m.cos[:, None] + rotate_half(mixed) * m.sin[:, None]


def later_pair_first(m, x):
    inputs = [heads(x * factor) for factor in (2, 3, 4, 5)]
    rotated = [by_halves(each, m.cos[None, None], m.sin[None, None]) for each in inputs[::-1]]
    return rotated[0] * rotated[1], rotated[2] * rotated[3]


def length_first(m, x):
    cos, sin = m.cos[None, :, None], m.sin[None, :, None]
    query, key = x.view(BATCH, LENGTH, HEADS, -1), x.sin().view(BATCH, LENGTH, HEADS, -1)
    return by_halves(query, cos, sin) * by_halves(key, cos, sin)


@cases(
    halves=(with_cos_sin(by_halves, lambda table: table[None, None]), ["rotary"]),
    interleaved=(with_cos_sin(lambda x, cos, sin: x * cos + rotate_pairs(x) * sin, lambda table: table), ["rotary"]),
    partial=(with_cos_sin(on_first_channels, lambda table: table[:, :4]), ["rotary"]),
    an_angle_for_each_pair=(with_cos_sin(by_pairs, lambda table: table[:, :4]), ["rotary"]),
    stacked_pairs=(on_query_and_key(by_stacked_pairs), ["rotary"]),
    complex_numbers=(on_query_and_key(by_complex_numbers), ["rotary"]),
    negated_sin=(on_query_and_key(with_a_negated_sin), ["rotary"]),
    pairs_reshaped=(on_query_and_key(with_pairs_reshaped), ["rotary"]),
    heads_and_length_mixed=(on_query_and_key(with_heads_and_length_mixed), []),
    later_pair_first=(later_pair_first, ["rotary", "rotary"]),
    length_first=(length_first, ["rotary"]),
    other_cos_sin_for_the_key=(
        lambda m, x: by_halves(heads(x), m.cos * 2, m.sin) * by_halves(heads(x.sin()), m.cos * 3, m.sin),
        [],
    ),
    the_other_way=(with_cos_sin(lambda x, cos, sin: x * cos - rotate_half(x) * sin, lambda table: table), []),
)
def test_rotary(function, expected, device):
    assert fused_in(function, device) == sorted(expected)


def rotated_attention(m, x, rotate=by_halves, edit=lambda table: table, kept=lambda q, k, v: ()):
    q, k, v = m.wide(x).view(BATCH, LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4).unbind(0)
    rotated = [rotate(each, edit(m.cos), edit(m.sin)) for each in (q, k)]
    return attend(*rotated, v), *kept(q, rotated[1], v)


def rotated_with_one_key_head(m, x):
    q, k, v = (each.unflatten(-1, (-1, 8)) for each in m.wide(x).split([32, 8, 8], -1))
    q, k = (by_halves(each, m.cos[None, :, None], m.sin[None, :, None]) for each in (q * 0.5, k))
    repeated = (each.transpose(1, 2) for each in (q, k, v))
    return F.scaled_dot_product_attention(*repeated, dropout_p=P, is_causal=True, enable_gqa=True)


def rotated_then_swapped(m, x):
    q, k, v = map(heads, m.wide(x).chunk(3, -1))
    return attend(by_halves(k, m.cos, m.sin), by_halves(q, m.cos, m.sin), v)


def rotated_then_reordered(m, x):
    q, k, v = (heads(f(x)) for f in (m.a, m.b, m.c))
    q, k = (by_halves(each, m.cos, m.sin) for each in (q, k))
    return attend(q.transpose(1, 2).reshape(q.shape), k, v)


def rotated_without_gradients(m, x):
    q, k, v = map(heads, m.wide(x).chunk(3, -1))
    with torch.no_grad():
        q, k = (by_halves(each, m.cos, m.sin) for each in (q, k))
    return attend(q, k, v)


def edited_after_its_gemm(m, x):
    y = m.a(rotated_attention(m, x)[0]).sin().clone()
    y.view(BATCH, -1)[:, 0] = 1
    return y


def value_edited_after_attention(m, x):
    q, k, v = (heads(f(x)) for f in (m.a, m.b, m.c))
    context = attend(by_halves(q, m.cos, m.sin), by_halves(k, m.cos, m.sin), v.clone()).sin()
    rows = v.transpose(1, 2)
    rows.reshape(-1).mul_(2)
    return context + rows.flatten(2)


ROTATED = {
    "edited_after_its_gemm": (edited_after_its_gemm, True),
    "rotated": (rotated_attention, True),
    "rotated_in_pairs": (lambda m, x: rotated_attention(m, x, lambda x, c, s: x * c + rotate_pairs(x) * s), True),
    "rotated_in_part": (lambda m, x: rotated_attention(m, x, on_first_channels, lambda table: table[:, :4]), True),
    "rotated_by_learned_cos_sin": (lambda m, x: rotated_attention(m, x, edit=lambda table: table * m.w[:8]), True),
    "rotated_with_one_key_head": (rotated_with_one_key_head, True),
    "query_is_read_again": (lambda m, x: rotated_attention(m, x, kept=lambda q, k, v: [q.sin()]), False),
    "key_is_cached": (lambda m, x: rotated_attention(m, x, kept=lambda q, k, v: [k]), False),
    "rotated_without_gradients": (rotated_without_gradients, False),
    "rotated_then_swapped": (rotated_then_swapped, False),
    "rotated_then_reordered": (rotated_then_reordered, False),
}


@cases(**ROTATED)
def test_attention_applies_rope_to_a_gemm_that_nothing_else_reads(function, expected):
    fused = set(fused_in(function, "cpu"))
    assert fused >= ({"rotary + attention"} if expected else {"rotary", "attention"})


def normed_heads(m, x, norms=None, before=lambda heads: heads, after=lambda q, k: (q, k), rotated=WIDTH):
    """Qwen3's attention, with one head. `before` follows the GEMMs, and `after` the norms."""
    norms = norms or (lambda z: unit(z) * m.w, lambda z: unit(z) * m.v)
    q, k, v = (before(f(x).view(BATCH, LENGTH, 1, WIDTH)) for f in (m.a, m.b, m.c))
    q, k, *kept = after(*(norm(each).transpose(1, 2) for norm, each in zip(norms, (q, k), strict=True)))
    cos, sin = (table.repeat(1, 2)[:, :rotated] for table in (m.cos, m.sin))
    rotate = by_halves if rotated == WIDTH else on_first_channels
    return attend(rotate(q, cos, sin), rotate(k, cos, sin), v.transpose(1, 2)), *kept


def normed_as_gemma(m, x, key_first=False):
    q, k, v = (each.unflatten(-1, (1, WIDTH)).transpose(1, 2) for each in m.wide(x).chunk(3, -1))
    cos, sin = m.cos.repeat(1, 2), m.sin.repeat(1, 2)
    pairs = [(q, m.w), (k, m.v)][:: -1 if key_first else 1]
    rotated = [by_halves(unit(z) * (1 + weight), cos, sin) for z, weight in pairs][:: -1 if key_first else 1]
    return attend(*rotated, v)


def normed_and_cached(m, x):
    cos, sin = m.cos.repeat(1, 2), m.sin.repeat(1, 2)
    return tuple(by_halves(unit(f(x)[:, None]) * weight, cos, sin) for f, weight in ((m.a, m.w), (m.b, m.v)))


def weight_edited_before_the_rotation(m, x):
    weight = m.w.detach().clone()
    norms = [lambda z: unit(z.detach()) * weight] * 2
    return normed_heads(m, x, norms, after=lambda q, k: (weight.mul_(2), (q, k))[1])


IN_ATTENTION, APART = "rms norm of each head + rotary + attention", "rms norm of each head + rotary"


@cases(
    qwen3=(normed_heads, [IN_ATTENTION]),
    gemma3=(normed_as_gemma, [IN_ATTENTION]),
    key_first=(lambda m, x: normed_as_gemma(m, x, key_first=True), [IN_ATTENTION]),
    scaled_before=(lambda m, x: normed_heads(m, x, before=lambda heads: heads * 0.01), [APART]),
    cached=(normed_and_cached, [APART]),
    scaled_after=(lambda m, x: normed_heads(m, x, after=lambda q, k: (q * 0.5, k)), []),
    read_again=(lambda m, x: normed_heads(m, x, after=lambda q, k: (q, k, k.sin())), []),
    rotated_in_part=(lambda m, x: normed_heads(m, x, rotated=4), []),
    layer_norms=(lambda m, x: normed_heads(m, x, (m.norm, m.norm)), []),
    one_norm=(lambda m, x: normed_heads(m, x, (lambda z: unit(z) * m.w, torch.sin)), []),
    other_eps=(lambda m, x: normed_heads(m, x, [lambda z, e=e: F.rms_norm(z, [WIDTH], m.w, e) for e in (1, 2)]), []),
    weight_edited=(weight_edited_before_the_rotation, []),
)
def test_the_norms_of_heads_join_their_rotation(function, expected):
    assert [each for each in fused_in(function, "cpu") if "each head" in each] == expected


def test_heads_that_autocast_upcasts_are_normed_in_their_fused_qkv(device):
    block, x = leanops.convert(Formula(normed_heads).to(device)), torch.randn(BATCH, LENGTH, WIDTH, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert IN_ATTENTION in [line.what for line in leanops.explain(block, x.requires_grad_()).fused]


def test_a_gemm_that_is_edited_later_keeps_its_layout(device):
    assert not [each for each in fused_in(value_edited_after_attention, device) if "3 GEMMs" in each]


def test_a_rotation_that_asks_for_sizes_is_fused_at_any_size():
    stock = Formula(on_query_and_key(by_stacked_pairs)).double()
    converted = leanops.convert(copy.deepcopy(stock))
    for batch, length in ((2, 2), (3, 4), (4, 3)):
        x = torch.randn(batch, length, WIDTH, dtype=torch.float64)
        torch.testing.assert_close(results(converted, x), results(stock, x))
        assert [line.what for line in leanops.explain(converted, x.requires_grad_()).fused] == ["rotary"]


def halves(m, x, order=1):
    gate, up = m.wide(x).chunk(2, -1)[::order]
    return m.drop(F.gelu(gate) * up)


@cases(
    separate=(lambda m, x: F.silu(m.a(x)) * m.b(x), ["2 GEMMs as one", "silu gate"]),
    decomposed=(lambda m, x: m.drop(x * gelu_by_tanh(m.a(x))), ["gelu_tanh gate + dropout", "GEMM + bias"]),
    halves=(halves, ["gelu gate + dropout", "GEMM + bias"]),
    gate_last=(lambda m, x: halves(m, x, -1), ["gelu gate + dropout", "GEMM + bias"]),
    broadcast=(lambda m, x: F.silu(m.a(x)) * x[:1], ["GEMM + bias + silu"]),
    read_again=(lambda m, x: (z := F.silu(m.a(x))) * x - z, ["GEMM + bias + silu"]),
)
def test_gates(function, expected, device):
    assert fused_in(function, device) == sorted(expected)


def low_rank_is_read(m, x):
    low = m.down(m.drop(x))
    return m.a(x) + m.up(low), low


@cases(
    lora=(lambda m, x: m.a(x) + m.up(m.down(m.drop(x))) * 1.5, ["GEMM + LoRA + dropout"]),
    unscaled=(lambda m, x: x @ m.down.weight.T @ m.up.weight.T + m.a(x), ["GEMM + LoRA"]),
    another_base=(lambda m, x: x.sin() + 2 * m.up(m.down(m.drop(x))), ["LoRA + dropout"]),
    two_adapters=(
        lambda m, x: m.a(x) + m.up(m.down(m.drop(x))) * 2 + m.up(m.down(m.drop(x))) * 3,
        ["LoRA + dropout", "GEMM + LoRA + dropout"],
    ),
    read_again=(low_rank_is_read, ["GEMM", "GEMM + bias", "GEMM + residual"]),
)
def test_lora(function, expected, device):
    assert fused_in(function, device) == sorted(expected)


@cases(
    mean=(lambda m, x: F.cross_entropy(m.a(x).view(-1, WIDTH), m.labels), True),
    smoothed=(
        lambda m, x: F.cross_entropy(m.a(x).flatten(0, 1), m.labels, reduction="none", label_smoothing=0.2),
        True,
    ),
    class_weights=(lambda m, x: F.cross_entropy(m.a(x).view(-1, WIDTH), m.labels, m.w.detach().abs()), False),
    probabilities=(lambda m, x: F.cross_entropy(m.a(x).view(-1, WIDTH), x.view(-1, WIDTH).softmax(-1)), False),
)
def test_losses(function, expected, device):
    assert ("cross entropy" in fused_in(function, device)) == expected


def upcast_norm(m, x):
    wide = m.a(x).float()
    return m.b(m.w * unit(wide).to(x.dtype))


MIXED = {
    "bias_apart": lambda m, x: F.gelu(x @ m.a.weight + m.w),
    "upcast_activation": lambda m, x: m.b(gelu_by_tanh(m.a(x).float()).type_as(x)),
    "low_precision_residual": lambda m, x: m.a(x) + m.drop(m.b(x).float()),
    "post_norm": lambda m, x: (y := m.norm(x + m.drop(m.a(x)))) + m.b(y),
    "upcast_norm": upcast_norm,
    "gate": lambda m, x: F.silu(m.a(x).float()) * m.b(x),
    "rotary": lambda m, x: with_cos_sin(by_halves, lambda table: table)(m, m.a(x)),
    "lora": lambda m, x: m.a(x) + m.up(m.down(m.drop(x))) * 1.5 + m.b(x),
    "loss": lambda m, x: F.cross_entropy(m.a(x).float().view(-1, WIDTH), m.labels),
    **{name: ATTENTION[name][0] for name in ("separate", "fused_qkv", "a_row_sees_nothing", "folded_heads")},
    **{name: ROTATED[name][0] for name in ("rotated", "rotated_with_one_key_head")},
    "pre_norm": lambda m, x: x + m.drop(m.a(m.norm(x))),
    "normed_heads": normed_heads,
    "normed_and_cached": normed_and_cached,
}


@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16", "autocast"])
@pytest.mark.parametrize("name", MIXED)
def test_mixed_precision_keeps_stocks_dtypes_and_accuracy(name, autocast, device):
    stock = Formula(MIXED[name]).to(device, torch.bfloat16).to(torch.float32 if autocast else torch.bfloat16)
    x = torch.randn(BATCH, LENGTH, WIDTH).to(device, torch.bfloat16).to(stock.w.dtype)
    actual = results(leanops.convert(copy.deepcopy(stock), portable=True), x, autocast)
    rough = stock_results(stock, x, autocast)
    assert [getattr(each, "dtype", None) for each in actual] == [getattr(each, "dtype", None) for each in rough]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "float", torch.Tensor.double)
        exact = stock_results(copy.deepcopy(stock).double(), x.double())
    # The gradient of a key's bias is zero, and what is left of it is the rounding of terms as large as the others.
    usual = torch.stack([truth.norm() for truth in exact if truth is not None]).median()
    for ours, theirs, truth in zip(actual, rough, exact, strict=True):
        if truth is not None:
            size = usual if truth.norm() < 1e-9 else truth.norm()
            assert (ours - truth).norm() <= 2 * (theirs - truth).norm() + 2**-7 * size


def upcast_gelu(z):
    """CUDA's autocast does this to `pow`."""
    return 0.5 * z * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (z + 0.044715 * z.float() ** 3)))


@pytest.mark.parametrize("is_gated", [False, True])
def test_a_result_is_not_upcast_for_a_gemm_that_would_downcast_it(is_gated, device, plans):
    def function(m, x):
        hidden = upcast_gelu(m.a(x))
        return m.c(hidden * m.b(x) if is_gated else hidden)

    model, x = leanops.convert(Formula(function).to(device)), torch.randn(BATCH, LENGTH, WIDTH, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert "aten::to" not in calls_of(lambda: model(x), plans)
    (steps,) = names_of(plans)
    assert steps[steps.index("linear") :] == ["linear", *["gate"] * is_gated, "linear"]


@pytest.mark.parametrize("name", ["separate", "decomposed"])
def test_a_graph_for_any_size_fuses_as_much_as_one_for_a_single_size(name, plans):
    def function(m, x):
        q, k, v = (each.view(*x.shape[:2], HEADS, -1).transpose(1, 2) for each in m.wide(m.norm(x)).chunk(3, -1))
        if name == "decomposed":
            context = m.drop((q @ k.mT).softmax(-1)) @ v
        else:
            context = F.scaled_dot_product_attention(q, k, v, dropout_p=P)
        return x + m.drop(m.a(context.transpose(1, 2).reshape(x.shape)))

    stock = Formula(function).double()
    converted = leanops.convert(copy.deepcopy(stock), portable=True)
    for batch, length in ((2, 2), (3, 4), (5, 7)):
        x = torch.randn(batch, length, WIDTH, dtype=torch.float64)
        torch.testing.assert_close(results(converted, x), stock_results(stock, x))
        plans.clear()
        converted(x.requires_grad_())
        assert names_of(plans) == [["norm", "linear", "fused_qkv_attention", "linear"]]
