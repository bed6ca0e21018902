"""Masks that do not depend on how a batch is split over processes."""

import torch

from leanops._checks import checked_int
from leanops.nn import CudnnDropout

__all__ = ["shard_batch"]


def shard_batch(model: torch.nn.Module, index: int, count: int, *, dim: int = 0) -> None:
    """Tells the leanops modules in `model` that they see part `index` of `count` equal parts of each batch.

    Processes with the same seed then drop, between them, exactly what one process would drop from the whole batch.
    The setting is module state, so recomputation, scripts and compiled code see it. It is not in the state dict.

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
            if isinstance(module, CudnnDropout) and module.p > 0:
                raise ValueError(
                    f"leanops.{owner}: {name} is a CudnnDropout, whose mask cannot be split; use leanops.nn.Dropout"
                )
    for module in model.modules():
        # By attribute rather than class, since a scripted module has lost its class.
        if hasattr(module, "_shard_count"):
            module._shard_index, module._shard_count, module._shard_dim = index, count, dim
