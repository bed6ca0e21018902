"""Has a checkpoint recompute a block by the path that its forward pass took.

A fused block saves other tensors when one of its parts is hooked, and a non-reentrant checkpoint needs the same ones
twice. But hooks come and go in between: a `with` block ends, or transformers hooks a model for its hidden states.
"""

import weakref

import torch

from leanops._torch.checkpoints import current_checkpoint

HOOKED: dict[int, set[int]] = {}
"""For each living checkpoint whose forward pass met hooks, the modules that had them. Both are kept by `id`."""


def as_in_forward(module: torch.nn.Module, is_unhooked: bool) -> bool:
    """`is_unhooked`, or during recomputation what that was in the forward pass."""
    if torch.compiler.is_compiling():
        return is_unhooked
    checkpoint, is_recomputing = current_checkpoint()
    if is_recomputing:
        return id(module) not in HOOKED.get(id(checkpoint), ())
    if checkpoint is not None and not is_unhooked:
        if id(checkpoint) not in HOOKED:
            HOOKED[id(checkpoint)] = set()
            weakref.finalize(checkpoint, HOOKED.pop, id(checkpoint))
        HOOKED[id(checkpoint)].add(id(module))
    return is_unhooked
