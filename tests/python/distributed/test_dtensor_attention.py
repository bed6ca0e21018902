"""Attention on DTensors, sharded by batch and by head, drops what one process drops."""

import pytest
import torch
from torch.distributed.tensor import Partial, Shard

import leanops
from dtensors import R, check_against_reference, spread, spread_inputs, whole
from op_table import AttentionRow, P, stock_attention
from ranks import on_ranks

BY_BATCH, BY_HEAD, BY_BOTH = [Shard(0)], [Shard(1)], [Shard(0), Shard(1)]


def attention(query, key, value, attn_mask=None, *, device="cpu", **options):
    """A row whose inputs have these shapes, and those inputs."""
    shapes = {"query": query, "key": key, "value": value, "attn_mask": attn_mask}
    inputs = {name: lambda _, shape=shape: shape for name, shape in shapes.items() if shape}
    row = AttentionRow("attention", "scaled_dot_product_attention", inputs, stock_attention, {"p": P, **options})
    return row.keyed(), row.sample(device=device, requires_grad=True)


@pytest.mark.parametrize("is_causal", [False, True])
@on_ranks
def test_shards_by_batch_and_head_join_to_the_whole(is_causal, device):
    # Over four ranks the batch leaves one empty, and the heads are uneven.
    row, inputs = attention((3, 7, 5, 8), (3, 7, 9, 8), (3, 7, 9, 4), device=device, is_causal=is_causal)
    for placements in ([R], BY_BATCH, BY_HEAD, BY_BOTH):
        outputs, gradients = check_against_reference(row, inputs, spread_inputs(inputs, placements))
        assert {each.placements for each in (*outputs, *gradients)} == {tuple(placements)}


@pytest.mark.parametrize(
    ("heads", "key_heads", "key_placement", "expected", "key_gradient"),
    [
        (8, 4, Shard(1), Shard(1), Shard(1)),
        (3, 3, Shard(1), Shard(1), Shard(1)),
        (3, 1, R, Shard(1), Partial()),
        (8, 2, R, R, R),
        (12, 6, Shard(1), R, R),
    ],
)
@on_ranks
def test_grouped_queries_meet_their_keys(heads, key_heads, key_placement, expected, key_gradient):
    row, inputs = attention((2, heads, 5, 8), *[(2, key_heads, 6, 8)] * 2, enable_gqa=True)
    sharded = [spread(inputs[0], BY_HEAD), *spread_inputs(inputs[1:], [key_placement])]
    (output,), gradients = check_against_reference(row, inputs, sharded)
    assert (output.placements, gradients[1].placements) == ((expected,), (key_gradient,))


@pytest.mark.parametrize("mask_shape", [(5, 6), (1, 4, 5, 6), (3, 1, 1, 6), (3, 4, 5, 6)], ids=str)
@on_ranks
def test_additive_mask_is_split_or_repeated_and_gets_its_gradient(mask_shape):
    row, inputs = attention((3, 4, 5, 8), (3, 4, 6, 8), (3, 4, 6, 8), mask_shape)
    for placements in (BY_BATCH, BY_BOTH):
        sharded = [*spread_inputs(inputs[:3], placements), spread(inputs[3], [R] * len(placements))]
        check_against_reference(row, inputs, sharded)


@on_ranks
def test_padding_mask_follows_the_batch():
    row, inputs = attention(*[(4, 2, 6, 8)] * 3)
    seen = (torch.arange(6) < torch.tensor([6, 1, 3, 0]).view(4, 1)).view(4, 1, 1, 6)
    call = row.but(attn_mask=spread(seen, [Shard(0), R]))
    check_against_reference(row.but(attn_mask=seen), inputs, spread_inputs(inputs, BY_BOTH), call=call)


@pytest.mark.parametrize("placement", [Shard(2), Shard(3), Partial()], ids=str)
@on_ranks
def test_other_placements_are_gathered(placement):
    row, inputs = attention(*[(2, 4, 6, 8)] * 3, is_causal=True)
    (output,), _ = check_against_reference(row, inputs, spread_inputs(inputs, [Shard(1), placement]))
    assert output.placements == (Shard(1), R)


@on_ranks
def test_explicit_window_adds_to_the_shards_offset():
    row, inputs = attention(*[(2, 4, 6, 8)] * 3, global_size=(6, 4, 6, 6), global_offset=(4, 0, 0, 0))
    check_against_reference(row, inputs, spread_inputs(inputs, BY_HEAD))


@on_ranks
def test_without_a_key_every_device_draws_one(device):
    row, inputs = attention(*[(2, 4, 6, 8)] * 3, device=device)
    row = row.keyed(leanops.new_key(device))
    torch.manual_seed(0)
    check_against_reference(row, inputs, spread_inputs(inputs, BY_HEAD), call=row.but(key=None))


@on_ranks
def test_without_dropout_nothing_is_dropped_or_drawn():
    row, inputs = attention(*[(2, 4, 6, 8)] * 3, p=0.0, is_causal=True)
    state = torch.get_rng_state()
    check_against_reference(row, inputs, spread_inputs(inputs, BY_BOTH), call=row.but(key=None))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("training", [True, False])
@on_ranks
def test_compiled_module_gives_what_one_eager_process_gives(training):
    torch.compiler.reset()
    _, inputs = attention(*[(2, 6, 5, 8)] * 3)
    sharded = spread_inputs(inputs, BY_HEAD)
    layer = leanops.nn.ScaledDotProductAttention(P).train(training)
    results = []
    for function, operands in ((layer, inputs), (torch.compile(layer, fullgraph=True, backend="aot_eager"), sharded)):
        torch.manual_seed(1)
        output = function(*operands, is_causal=True)
        results.append((output, *torch.autograd.grad(output, operands, output.detach())))
    for expected, actual in zip(*results, strict=True):
        torch.testing.assert_close(whole(actual), expected)
