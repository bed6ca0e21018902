"""A process group of one, on the device's own back end. NCCL takes no CPU tensor, and a GPU's keys are CPU tensors."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import leanops
from leanops.distributed._agreement import Agreement
from own_models import Net, batch, pair, results


@pytest.fixture
def mesh(device, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(device, (1,))
    dist.destroy_process_group()


@pytest.fixture
def checked_keys(monkeypatch):
    """The keys that the ranks have compared."""
    keys, check = [], Agreement.check
    monkeypatch.setattr(Agreement, "check", lambda self, owner, key: (check(self, owner, key), keys.append(key)))
    return keys


def with_fsdp(model, mesh):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("wrap", [lambda model, _: DistributedDataParallel(model), with_fsdp], ids=["ddp", "fsdp"])
def test_a_wrapped_model_checks_its_keys_and_gives_the_gradients_of_a_bare_one(
    device, mesh, checked_keys, wrap, portable
):
    _, bare = pair(Net(), device, portable=portable)
    wrapped = wrap(copy.deepcopy(bare), mesh)
    # A part of a larger batch, since a whole one has no keys to compare.
    for model in (bare, wrapped):
        leanops.distributed.shard_batch(model, 1, 2)
    for _ in range(2):
        actual = [each.full_tensor() if isinstance(each, DTensor) else each for each in results(wrapped, batch(device))]
        torch.testing.assert_close(actual, results(bare, batch(device)))
    assert checked_keys


def test_a_dtensor_drops_what_its_tensor_does(device, mesh, checked_keys):
    layer, x = leanops.nn.Dropout(0.3), batch(device)
    y, grad = results(layer, distribute_tensor(x, mesh, [Shard(0)]), lambda x: layer(x).to_local())
    torch.testing.assert_close([y, grad.full_tensor()], results(layer, x), rtol=0, atol=0)
