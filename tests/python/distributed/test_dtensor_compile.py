"""Compiled calls on DTensors drop what one eager process drops."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed.tensor import Partial, Shard

import leanops
from dtensors import R, check_against_reference, spread, whole
from leanops.distributed._compile_cache import ONE_RANK_CONFIG
from op_table import P, named
from ranks import on_ranks
from subjects import seeded


def chain(x, bias, weight, residual):
    """Every op that takes DTensors sharded in any way, with keys drawn inside the graph."""
    x = leanops.dropout_(leanops.bias_add(leanops.dropout(x, P), bias), P)
    x = leanops.bias_dropout_add(x, bias, leanops.value(residual), P, activation="gelu")
    x = leanops.norm(x, weight, bias)
    return leanops.bias_dropout_add_norm(x, bias, residual, weight, None, P)


def check_chain(compiled, shape, x_placements, residual_placements, device="cpu"):
    sizes = shape, shape[-1:], shape[-1:], shape
    inputs = [torch.randn(size, device=device, requires_grad=True) for size in sizes]
    grads = list(torch.randn(2, *shape, device=device))
    replicated = [R] * len(x_placements)
    sharded = list(map(spread, inputs, (x_placements, replicated, replicated, residual_placements)))

    torch.manual_seed(3)
    expected = chain(*inputs)
    expected += torch.autograd.grad(expected, inputs, grads)
    torch.manual_seed(3)
    results = compiled(*sharded)
    results += torch.autograd.grad(results, sharded, [spread(grad, results[0].placements) for grad in grads])
    for result, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(whole(result), wanted.cpu(), rtol=1e-4, atol=1e-4)


@on_ranks
def test_ranks_keep_their_own_offsets_when_they_share_a_warm_cache(device):
    for warm in (False, True):
        torch.compiler.reset()
        counters.clear()
        # Equal shards, so that nothing but the offsets tells the ranks' graphs apart.
        check_chain(torch.compile(chain, fullgraph=True), (4, 6, 16), *[[Shard(0), Shard(1)]] * 2, device)
        assert (counters["aot_autograd"]["autograd_cache_hit"] + counters["inductor"]["fxgraph_cache_hit"] > 0) == warm
        dist.barrier()


@pytest.mark.parametrize(
    "placements",
    [([Shard(1)], [Shard(1)]), ([Partial(), Shard(2)], [Shard(1), R])],
    ids=["uneven_and_empty", "redistributed"],
)
@on_ranks
def test_compiled_shards_join_to_the_whole(placements):
    torch.compiler.reset()
    check_chain(torch.compile(chain, fullgraph=True, backend="aot_eager"), (3, 5, 10), *placements)


@on_ranks
def test_a_compiled_column_parallel_product_draws_the_mask_of_one_process():
    torch.compiler.reset()
    (row,) = named("linear")
    inputs = row.sample((4, 5, 16), requires_grad=True)
    sharded = list(map(spread, inputs, ([Shard(0), R], [R, Shard(0)], [R, Shard(0)], [Shard(0), Shard(2)])))
    compiled = torch.compile(row, fullgraph=True, backend="aot_eager")
    check_against_reference(row.keyed(seeded(leanops.new_key)), inputs, sharded, call=partial(seeded, compiled))


@on_ranks
def test_one_compile_supports_every_length():
    torch.compiler.reset()
    compiled = torch.compile(chain, fullgraph=True, dynamic=True, backend="aot_eager")
    check_chain(compiled, (7, 12, 10), [Shard(1)], [Shard(1)])
    with torch.compiler.set_stance("fail_on_recompile"):
        check_chain(compiled, (9, 32, 10), [Shard(1)], [Shard(1)])


@on_ranks
def test_compiled_graph_checks_keys_as_it_runs_even_on_a_rank_with_an_empty_shard():
    torch.compiler.reset()
    x = spread(torch.ones(3, 8), [Shard(0)])
    compiled = torch.compile(lambda x: leanops.dropout(x, P).neg(), fullgraph=True)
    torch.manual_seed(1)
    expected = leanops.dropout(torch.ones(3, 8), P).neg(), leanops.new_key()
    torch.manual_seed(1)
    assert torch.equal(whole(compiled(x)), expected[0])
    assert torch.equal(leanops.new_key(), expected[1])

    torch.manual_seed(dist.get_rank())
    with pytest.raises(ValueError, match="key must be the same on all ranks"):
        for _ in range(4093):
            compiled(x)


@on_ranks
def test_one_graph_for_all_ranks_is_refused():
    torch.compiler.reset()
    x = spread(torch.ones(4, 8), [Shard(0)])
    refusal = r"leanops\.dropout: compile_on_one_rank must be off"
    with ONE_RANK_CONFIG.patch(compile_on_one_rank=True), pytest.raises(RuntimeError, match=refusal):
        torch.compile(leanops.dropout, fullgraph=True, backend="aot_eager")(x)


@on_ranks
def test_a_language_models_ops_give_the_loss_of_one_process():
    def loss_of(x, cos, sin, target):
        return leanops.cross_entropy(leanops.gated(*leanops.rotary(x, x.sin(), cos, sin), P), target)

    inputs = torch.randn(2, 3, 7, 8, requires_grad=True), *torch.randn(2, 7, 4), torch.randint(8, (2, 3, 7))
    inputs[-1][:, :, :3] = -100
    sharded = list(map(spread, inputs, ([Shard(2)], [R], [R], [R])))
    expected = seeded(loss_of, *inputs)
    actual = seeded(torch.compile(loss_of, fullgraph=True, backend="aot_eager"), *sharded)
    torch.testing.assert_close(whole(actual), expected)
    torch.testing.assert_close(
        whole(*torch.autograd.grad(actual, sharded[0])), *torch.autograd.grad(expected, inputs[0])
    )
