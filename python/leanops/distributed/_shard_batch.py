"""`leanops.distributed.shard_batch`."""

import logging
from typing import Any

import torch

from leanops._checks import checked_int
from leanops._convert.dropout import audit, unconverted_rng
from leanops._convert.state import mask_settings_of, state_of
from leanops._ops import OPS
from leanops._torch import baked_in_dropout
from leanops.distributed._data_parallel import watch_generators
from leanops.distributed._layouts import known_batch_dims
from leanops.nn import CudnnDropout


def shard_batch(model: torch.nn.Module, index: int, count: int, *, dim: int | None = None) -> None:
    """Tells the dropouts in `model` that they see part `index` of `count` equal parts of each batch.

    Processes with the same seed then drop, between them, exactly what one process would drop from the whole batch.
    The setting is module state, so recomputation, scripts and compiled code see it. It is not in the state dict.
    If `model` is already wrapped in DDP or FSDP2, its forward also checks now and then that the ranks' seeds agree.
    The logger "leanops" warns of randomness that does not follow, now or in a converted model's first training pass.

    Args:
        model: A module, which may be scripted.
        index: This process's part, usually its rank.
        count: The number of parts. 1 undoes the call.
        dim: The batch dimension of each dropout's input, 0 by default. Torch's transformer layers, attention and
            channel dropouts have a layout of their own.
    """
    owner = "distributed.shard_batch"
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"leanops.{owner}: model must be a torch.nn.Module, but got {type(model).__name__}")
    count = checked_int(owner, "count", count, minimum=1)
    index = checked_int(owner, "index", index, minimum=0)
    dim = None if dim is None else checked_int(owner, "dim", dim)
    if index >= count:
        raise ValueError(f"leanops.{owner}: index must be less than count, {count}, but got {index}")
    if count > 1:
        for name, module in model.named_modules(prefix="model"):
            if reason := _why_unshardable(module):
                raise ValueError(f"leanops.{owner}: {name} {reason}")
    holders = {module: own for module in model.modules() if (own := mask_settings_of(module)) is not None}
    known = known_batch_dims(model)
    is_new = not holders  # Whether there is more to the call than another index.
    for module, settings in holders.items():
        own_dim = known.get(module, dim or 0)
        part = (0, 1, 0) if own_dim is None else (index, count, own_dim)
        is_new |= (settings._shard_count, settings._shard_dim) != part[1:]
        settings._shard_index, settings._shard_count, settings._shard_dim = part
    watch_generators(model, list(holders))
    if count == 1:
        audit.cancel(model)
    elif is_new:
        _warn(model, dim, known)


def _warn(model: torch.nn.Module, dim: int | None, known: dict[torch.nn.Module, int | None]) -> None:
    owner = "distributed.shard_batch"
    reported = {
        unconverted_rng.kind_of(module)
        for module in unconverted_rng.warn_of_torchs_rng(model, owner, unconverted_rng.SHARDS_MAY_DIFFER)
    }
    is_unclear = dim is None and 1 in known.values()
    if is_unclear:
        message = "is taken to be batch first, but torch's layers in this model are not; pass dim to say which it is"
        unconverted_rng.log_grouped(
            owner,
            (
                (logging.WARNING, f"{unconverted_rng.kind_of(module)} {message}", name)
                for name, module in model.named_modules(prefix="model")
                if module not in known and _follows_dim(module)
            ),
        )
    audit.arm(model, {0, 1 if is_unclear else dim or 0}, reported)


def _follows_dim(module: Any) -> bool:
    if (state := state_of(module)) is not None and state.conditions:
        return unconverted_rng.can_drop(state.conditions.values(), module)
    return (
        hasattr(module, "_shard_count")
        and getattr(module, "p", 0) > 0
        and unconverted_rng.kind_of(module) != "ScaledDotProductAttention"
    )


def _why_unshardable(module: torch.nn.Module) -> str | None:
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
