"""The key and the window that `portable` and `shard_batch` give a call. TorchScript compiles these."""

# For torch.jit.is_tracing. TorchScript would misread an inline comment with two codes.
# mypy: disable-error-code="attr-defined, no-untyped-call"

import torch
from torch import Tensor

from leanops._ops.new_key import new_key


def portable_key(x: Tensor, p: float) -> Tensor | None:
    """A key from the CPU's generator if an op on x would draw one, else None."""
    # A trace must not depend on the size of its example.
    if 0 < p < 1 and (torch.jit.is_tracing() or x.numel() > 0):
        return new_key()
    return None


def window_of(x: Tensor, dim: int, index: int, count: int) -> tuple[list[int] | None, list[int] | None]:
    """The `global_size` and `global_offset` that place x in the whole batch."""
    if count == 1:
        return None, None
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"leanops.distributed.shard_batch: dim is {dim}, but x has {x.dim()} dimensions")
    size, offset = list(x.shape), [0] * x.dim()
    offset[dim] = x.size(dim) * index
    size[dim] = x.size(dim) * count
    return size, offset


def weights_window_of(
    query: Tensor, key: Tensor, value: Tensor, index: int, count: int
) -> tuple[list[int] | None, list[int] | None]:
    """Places attention's weights in the whole batch. They are batch first, whatever the rest of the model is."""
    if count == 1:
        return None, None
    rank = max(query.dim(), max(key.dim(), value.dim()))  # TorchScript's max takes two numbers.
    if rank < 3:
        raise ValueError(f"leanops.distributed.shard_batch: attention needs a batch, but query is {query.shape}")
    size, offset = [1] * rank, [0] * rank
    for operand in (value, key, query):
        for dim in range(-operand.dim(), -2):
            if operand.size(dim) != 1:
                size[dim] = operand.size(dim)
    size[-2], size[-1] = query.size(-2), key.size(-2)
    offset[0] = size[0] * index
    size[0] *= count
    return size, offset
