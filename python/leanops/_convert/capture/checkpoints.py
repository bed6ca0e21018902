"""Has a checkpoint recompute a block by the path that its forward pass took.

A non-reentrant checkpoint needs the same saved tensors twice, and each path saves others. But hooks come and go in
between: a `with` block ends, or transformers hooks a model for its hidden states. And a second forward pass, at another
length, brings a new graph.
"""

import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from leanops._torch.checkpoints import current_checkpoint, saving_hook

_Entry = TypeVar("_Entry")

HOOKED: dict[int, dict[int, bool]] = {}
"""The modules that had hooks in a checkpoint's forward pass."""
_paths: dict[int, dict[int, list[Any]]] = {}
"""How each call of a block ran there."""
_remaining: dict[int, dict[int, Iterator[Any]]] = {}
"""The calls that a recomputation has still to repeat."""


def as_in_forward(module: torch.nn.Module, is_unhooked: bool) -> bool:
    """Returns `is_unhooked`, or during recomputation what that was in the forward pass."""
    if torch.compiler.is_compiling():
        return is_unhooked
    checkpoint, is_recomputing = current_checkpoint()
    if is_recomputing:
        return id(module) not in HOOKED.get(id(checkpoint), ())
    if checkpoint is not None and not is_unhooked:
        _notes_of(HOOKED, checkpoint)[id(module)] = True
    return is_unhooked


def note_path(checkpoint: object, block: torch.nn.Module, path: object) -> None:
    """Records how a call of the block runs in the checkpoint's forward pass."""
    _notes_of(_paths, checkpoint).setdefault(id(block), []).append(path)


def next_path(checkpoint: object, block: torch.nn.Module) -> Any:
    """Returns what was noted for the call being recomputed, or None. Backward may recompute more than once."""
    remaining = _notes_of(_remaining, saving_hook())
    if id(block) not in remaining:
        remaining[id(block)] = iter(_paths.get(id(checkpoint), {}).get(id(block), ()))
    return next(remaining[id(block)], None)


def _notes_of(table: dict[int, dict[int, _Entry]], owner: object) -> dict[int, _Entry]:
    """Returns the entries for modules, which last as long as the owner. Both are kept by `id`."""
    if id(owner) not in table:
        table[id(owner)] = {}
        weakref.finalize(owner, table.pop, id(owner))
    return table[id(owner)]
