"""Ranks that share a mask but not a key are refused, at the cost of few collectives."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

import leanops
from dtensors import R, spread
from leanops.distributed import shard_batch
from op_table import P, named
from ranks import WORLD, on_ranks
from subjects import seeded

REFUSAL = r"key must be the same on all ranks.*\n.*Call torch\.manual_seed with one seed on every rank"


def unused_line():
    return DeviceMesh.from_group(dist.new_group(), "cpu")


def reductions():
    return mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce)


@pytest.mark.parametrize("name", ["dropout", "dropout_in_place", "fused", "layer_norm"])
@on_ranks
def test_first_use_is_refused_on_every_rank_if_one_has_another_seed(name):
    (row,) = named(name)
    mesh = init_device_mesh("cpu", (2, 2))
    inputs = [spread(each, [Shard(0), R], mesh) for each in row.sample()]
    torch.manual_seed(int(dist.get_rank() == 3))
    for _ in range(2):
        with pytest.raises(ValueError, match=rf"leanops\.{row.op}: {REFUSAL}"):
            row(*inputs)
    torch.manual_seed(0)
    row(*inputs)


@on_ranks
def test_explicit_keys_must_agree_but_then_seeds_need_not():
    x = spread(torch.ones(8), [R], unused_line())
    torch.manual_seed(dist.get_rank())
    with pytest.raises(ValueError, match=REFUSAL):
        leanops.dropout(x, P, key=torch.tensor([7, dist.get_rank()]))
    leanops.dropout(x, P, key=torch.tensor([7, 2**63], dtype=torch.uint64))
    leanops.dropout(x, P, generator=torch.Generator().manual_seed(1))


@on_ranks
def test_intervals_double_and_a_late_drift_is_caught():
    x = spread(torch.ones(8, requires_grad=True), [Shard(0)], unused_line())
    checked = []
    with reductions() as all_reduce:
        for call in range(1, 41):
            all_reduce.reset_mock()
            y = leanops.dropout(x, P)
            y.backward(y)
            checked += [call] * all_reduce.call_count
    assert checked == [1, 2, 4, 8, 16, 32]

    if dist.get_rank() == 2:
        torch.rand(1)
    for _ in range(41, 64):
        leanops.dropout(x, P)
    with pytest.raises(ValueError, match=REFUSAL):
        leanops.dropout(x, P)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("portable", [False, True])
@on_ranks
def test_data_parallel_ranks_with_other_seeds_are_refused(wrapper, portable):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), leanops.nn.Dropout(P, portable=portable))
    model = DistributedDataParallel(model) if wrapper == "ddp" else fully_shard(model, mesh=unused_line())
    x = torch.ones(2, 4)
    torch.manual_seed(dist.get_rank())
    for _ in range(2):
        shard_batch(model, dist.get_rank(), WORLD)
    with pytest.raises(ValueError, match=rf"leanops\.distributed\.shard_batch: {REFUSAL}"):
        model(x)

    # Neither eval nor a batch that is no longer sharded promises anything.
    model.eval()(x).sum().backward()
    shard_batch(model, 0, 1)
    model.train()(x).sum().backward()

    shard_batch(model, dist.get_rank(), WORLD)
    torch.manual_seed(0)
    with reductions() as all_reduce:
        for _ in range(7):
            model(x).sum().backward()
    assert sum(call.args[0].dtype == torch.int64 for call in all_reduce.call_args_list) == 3


def sharded_ddp():
    model = DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(4, 4), leanops.nn.Dropout(P)))
    shard_batch(model, dist.get_rank(), WORLD)
    return model


@on_ranks
def test_the_refusal_names_every_likely_cause():
    model = sharded_ddp()
    # Stock dropout on a batch that each rank has padded to its own length.
    torch.nn.functional.dropout(torch.ones(2, 8 + dist.get_rank()), P)
    with pytest.raises(ValueError, match=REFUSAL) as refusal:
        model(torch.ones(2, 4))
    for cause in ("seeds differ", "draw more than others", "shapes differ", "skip a layer", "key or generator"):
        assert cause in str(refusal.value)


@on_ranks
def test_ddp_may_join_ranks_with_uneven_data_in_every_epoch():
    model, x = sharded_ddp(), torch.ones(2, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()

    train(1)
    for batches in ((2, 5, 0, 3), (4, 1, 1, 9)):
        with model.join():
            train(batches[dist.get_rank()])
        train(4)
    weights = [torch.empty(4, 4) for _ in range(WORLD)]
    dist.all_gather(weights, model.module[0].weight.detach())
    assert all(torch.equal(each, weights[0]) for each in weights)


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
@on_ranks
def test_a_copy_of_a_ddp_model_drops_alike_and_has_one_check_of_its_own(how):
    model, x = sharded_ddp(), torch.ones(2, 4)
    model(x).sum().backward()
    twin = copy.deepcopy(model) if how == "deepcopy" else pickle.loads(pickle.dumps(model))
    with torch.no_grad():
        expected = seeded(model, x)
        model.eval()
        torch.manual_seed(dist.get_rank())
        with pytest.raises(ValueError, match=REFUSAL):
            twin(x)
        shard_batch(twin, dist.get_rank(), WORLD)
        with reductions() as all_reduce:
            assert torch.equal(seeded(twin, x), expected)
    assert all_reduce.call_count == 1
