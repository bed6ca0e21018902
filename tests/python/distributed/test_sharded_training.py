"""The demo's model trains alike, with dropout on, however it is spread over processes."""

import copy
import functools
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import leanops
from dtensors import R, mesh_of, spread, whole
from programs import run_python
from ranks import on_ranks

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"
sys.path.insert(0, str(EXAMPLES))


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@on_ranks
def test_loss_curves_agree_on_one_two_and_four_processes(wrapper):
    from sharded_training import train_each_way

    curves = train_each_way("cpu", wrapper, steps=3)
    if dist.get_rank() == 0:
        assert list(curves) == ["1 x cpu", "2 x cpu", "4 x cpu"]
        for losses in curves.values():
            torch.testing.assert_close(losses, curves["1 x cpu"], rtol=0, atol=1e-5)


@pytest.mark.slow
def test_example_runs_under_torchrun_and_matches_the_cpu(device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    output = run_python(*torchrun, EXAMPLES / "sharded_training.py", "--steps=3", f"--device={device}", cwd=tmp_path)
    (row,) = (line for line in output.splitlines() if line.startswith(f"2 x {device}"))
    assert float(row.split()[-1]) < 1e-5
    assert (tmp_path / "out/sharded/loss.png").stat().st_size > 0


def split_by_tensor_and_sequence(model, mesh):
    """Shards hidden units and heads, and between them the residual stream by position."""
    by_column = functools.partial(ColwiseParallel, input_layouts=Shard(1), use_local_output=False)
    plan = {
        "blocks.*.query_key_value": by_column(output_layouts=R),
        "blocks.*.expand.linear": by_column(),
        "blocks.*.join_*.linear": RowwiseParallel(output_layouts=Shard(1), use_local_output=False),
        "head": by_column(output_layouts=R),
    }
    parallelize_module(model, mesh, plan)
    distribute_module(model, mesh)
    for block in model.blocks:
        block.attend.register_forward_pre_hook(
            lambda _, operands: tuple(each.redistribute(placements=[Shard(1)]) for each in operands)
        )


@on_ranks
def test_data_tensor_and_sequence_parallelism_together_give_the_gradients_of_one_process():
    from char_transformer import CharTransformer

    single = CharTransformer(12, context=8, width=16, p=0.3)
    model, mesh, windows = copy.deepcopy(single), mesh_of(2), torch.randint(12, (6, 9))
    split_by_tensor_and_sequence(model, mesh["tp"])
    fully_shard(model, mesh=mesh["dp"])
    leanops.distributed.shard_batch(model, mesh.get_local_rank("dp"), 2)

    torch.manual_seed(1)
    F.cross_entropy(single(windows[:, :-1]).mT, windows[:, 1:]).backward()
    torch.manual_seed(1)
    part = windows.chunk(2)[mesh.get_local_rank("dp")]
    F.cross_entropy(model(spread(part[:, :-1], mesh=mesh["tp"])).full_tensor().mT, part[:, 1:]).backward()
    for (name, expected), parameter in zip(single.named_parameters(), model.parameters(), strict=True):
        assert parameter.grad.placements == parameter.placements, name
        torch.testing.assert_close(whole(parameter.grad), expected.grad)


@on_ranks
def test_value_is_initialised_after_fsdp_has_sharded_it():
    data = torch.randn(6, 3)
    layer = fully_shard(leanops.nn.Value(data, frozen=False, device="meta"), mesh=mesh_of(1))
    layer.to_empty(device="cpu").reset_parameters()
    assert torch.equal(layer([2]), data.expand(2, 6, 3))


def test_shard_batch_refuses_attention_that_was_traced_with_dropout_on():
    operands = (torch.ones(2, 2, 4, 8),) * 3
    layer = leanops.nn.ScaledDotProductAttention(0.3)
    with pytest.raises(ValueError, match="shard_batch: model is traced or frozen"):
        leanops.distributed.shard_batch(torch.jit.trace(layer, operands, check_trace=False), 1, 2)
    leanops.distributed.shard_batch(torch.jit.trace(layer.eval(), operands), 1, 2)
