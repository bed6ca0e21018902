"""`leanops.new_key`."""

# mypy: warn-return-any=False

import torch
from torch import Generator, Tensor

from leanops._ops.description import Op
from leanops._ops.front import front, ops


@front
def new_key(device: torch.device | str | None = None, *, generator: Generator | None = None) -> Tensor:
    """Draws a key, an int64 tensor of two elements. One key gives one mask on every device and in every dtype.

    Args:
        device: Where the key lives. Defaults to the generator's device, else to the CPU.
        generator: Where the key is drawn from, in place of the default generator of `device`.
    """
    if generator is None:
        return ops.new_key.default(device)
    return ops.new_key.default(device, generator=generator)


OP = Op(new_key)
