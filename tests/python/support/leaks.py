"""Finds tensors that a step leaves behind, even those in a cycle of autograd's, which no collector sees."""

import contextlib
import gc

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint


class SavingFailed(Exception):
    pass


@contextlib.contextmanager
def failing_to_save(position):
    """The saved-tensor hook raises at the tensor in this position. Yields the shapes of all that it got."""
    shapes = []

    def pack(tensor):
        shapes.append(tensor.shape)
        if len(shapes) > position:
            raise SavingFailed
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor), contextlib.suppress(SavingFailed):
        yield shapes


def after_collecting(count):
    """What `count()` gives once garbage is collected. That is slow, and needless if it already gives none."""
    return count() and (gc.collect(), count())[1]


def inputs_left_by_checkpoints(call, inputs, steps=3, **options):
    """How many steps left their recomputed inputs alive. `call` comes last in its checkpoint, so it is cut short."""
    storages = []

    def block(*inputs):
        fresh = [tensor.clone() for tensor in inputs]
        storages.append([StorageWeakRef(tensor.untyped_storage()) for tensor in fresh])
        return call(*fresh)

    for _ in range(steps):
        leaves = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
        sum(output.float().square().sum() for output in checkpoint(block, *leaves, **options)).backward()
    return after_collecting(lambda: sum(not all(storage.expired() for storage in step) for step in storages))
