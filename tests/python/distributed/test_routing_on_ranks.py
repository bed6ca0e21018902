"""Routed code in several processes."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, init_device_mesh
from torch.nn import functional as F

import leanops
from dtensors import spread
from leanops.distributed import shard_batch
from own_models import BATCH, WIDTH, Block, Calls, batch, pair
from ranks import WORLD, on_ranks


@on_ranks
def test_ddp_ranks_of_a_routed_model_may_differ_in_length_but_not_in_seed():
    rank = torch.distributed.get_rank()
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Calls(lambda x: F.dropout(x)))
    model = nn.parallel.DistributedDataParallel(pair(model)[1])
    shard_batch(model, rank, WORLD)
    torch.manual_seed(rank)
    with pytest.raises(ValueError, match="key must be the same on all ranks"):
        model(batch())
    torch.manual_seed(0)
    for _ in range(4):
        model(batch()[:, : 1 + rank]).sum().backward()


@on_ranks
def test_attention_that_is_split_by_token_is_left_to_context_parallelism():
    class Ring(torch.overrides.TorchFunctionMode):
        """Stands where torch's own attention would get the call, which has a ring only on a GPU."""

        def __torch_function__(self, func, types, args=(), kwargs=None):
            return mock.sentinel.ring if func is F.scaled_dot_product_attention else func(*args, **(kwargs or {}))

    model = leanops.convert(Calls(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)))
    by_token, by_head = (spread(torch.ones(2, WORLD, WORLD, 8), [Shard(dim)]) for dim in (2, 1))
    with Ring():
        assert model(by_token) is mock.sentinel.ring
        assert model(by_head).shape == by_head.shape


@on_ranks
def test_blocks_under_fsdp2_are_fused_and_give_the_gradients_of_one_process():
    rank = torch.distributed.get_rank()
    _, whole = pair(nn.Sequential(Block(), Block()))
    model, mesh = copy.deepcopy(whole), init_device_mesh("cpu", (WORLD,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    shard_batch(model, rank, WORLD)
    assert len(model[:1]) == 1
    for step in range(2):
        for each, x in ((whole, batch()), (model, batch().chunk(WORLD)[rank])):
            torch.manual_seed(step)
            (each(x).sum() / len(x)).backward()
    gradients = [each.grad.full_tensor() for each in model.parameters()]
    torch.testing.assert_close(gradients, [each.grad for each in whole.parameters()])
    assert {line.kind for line in leanops.explain(model, batch()[: BATCH // WORLD]).fused} == {"FSDPBlock"}


@on_ranks
def test_a_converted_dropout_on_dtensors_takes_the_first_ranks_key_whatever_the_seeds():
    x = torch.randn(WORLD, WORLD, 3, 8)
    calls = {
        nn.Dropout(0.5): lambda x: leanops.dropout(x, 0.5),
        Calls(lambda x: F.dropout(x, 0.5)): lambda x: leanops.dropout(x, 0.5),
        Calls(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)): (
            lambda x: leanops.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        ),
    }
    for module, reference in calls.items():
        leanops.convert(module)
        for placement in (Shard(1), Replicate()):
            for call in (module, torch.compile(module, backend="aot_eager", fullgraph=True)):
                torch.manual_seed(7)
                expected = reference(x)
                torch.manual_seed(7 + torch.distributed.get_rank())
                torch.testing.assert_close(call(spread(x, [placement])).full_tensor(), expected)
