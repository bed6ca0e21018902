"""`leanops.distributed.shard_batch`."""

from typing import Any

import torch

from leanops._checks import checked_int
from leanops._ops import OPS
from leanops._torch import baked_in_dropout
from leanops.distributed._data_parallel import watch_generators
from leanops.nn import CudnnDropout


def shard_batch(model: torch.nn.Module, index: int, count: int, *, dim: int = 0) -> None:
    """Tells the leanops modules in `model` that they see part `index` of `count` equal parts of each batch.

    Processes with the same seed then drop, between them, exactly what one process would drop from the whole batch.
    The setting is module state, so recomputation, scripts and compiled code see it. It is not in the state dict.
    If `model` is already wrapped in DDP or FSDP2, its forward also checks now and then that the ranks' seeds agree.

    Args:
        model: A module, which may be scripted.
        index: This process's part, usually its rank.
        count: The number of parts. 1 undoes the call.
        dim: The batch dimension of every module's input.
    """
    owner = "distributed.shard_batch"
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"leanops.{owner}: model must be a torch.nn.Module, but got {type(model).__name__}")
    count = checked_int(owner, "count", count, minimum=1)
    index = checked_int(owner, "index", index, minimum=0)
    dim = checked_int(owner, "dim", dim)
    if index >= count:
        raise ValueError(f"leanops.{owner}: index must be less than count, {count}, but got {index}")
    if count > 1:
        for name, module in model.named_modules(prefix="model"):
            if obstacle := _obstacle(module):
                raise ValueError(f"leanops.{owner}: {name} {obstacle}")
    # By attribute rather than class, since a scripted module has lost its class.
    keyed = [module for module in model.modules() if hasattr(module, "_shard_count")]
    for module in keyed:
        for attribute, number in (("_shard_index", index), ("_shard_count", count), ("_shard_dim", dim)):
            setattr(module, attribute, number)
    watch_generators(model, keyed)


def _obstacle(module: torch.nn.Module) -> str | None:
    """Why the module's masks cannot follow a shard, if they cannot."""
    is_cudnn = isinstance(module, CudnnDropout) or getattr(module, "original_name", None) == CudnnDropout.__name__
    if is_cudnn and getattr(module, "p", 0) > 0:
        return "is a CudnnDropout, whose mask cannot be split; use leanops.nn.Dropout"
    if isinstance(module, torch.jit.ScriptModule) and _has_dropout_baked_in(module):
        return "is traced or frozen with dropout on, so its masks are fixed; call shard_batch first, or script it"
    return None


def _has_dropout_baked_in(script: Any) -> bool:
    if not baked_in_dropout.method_test_of(script)("forward"):
        return False
    return any(
        all(call.namedInput(argument).toIValue() for argument in op.drops_if)
        for op in OPS
        if op.drops_if
        for call in script.graph.findAllNodes(f"leanops::{op.name}")
    )
