"""Follows a batch's two dimensions through the calls that rearrange a tensor."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from leanops._convert.patterns.ir.tensors import shape_of
from leanops._torch.graphs import sample_of

BATCH, LENGTH = "batch", "length"

Dim = tuple[int | str, ...]
"""A dimension's factors, outermost first: `(BATCH, 12)` is that of `view(batch * heads, ...)`."""


class Refusal(Exception):
    """Says what the block does that packed rows cannot."""

    def __init__(self, reason: str, may_mix: bool = True) -> None:
        super().__init__(reason)
        self.may_mix = may_mix


class Layout(NamedTuple):
    """That of a tensor with a value for each token. Packed, its BATCH is 1 and its LENGTH the number of rows."""

    batch: int
    """Which of the block's batches it has the tokens of."""
    dims: tuple[Dim, ...]
    """A batch that is always 1 is not among their factors."""


def has_tokens(dim: Dim) -> bool:
    """Whether the batch or the length runs along it."""
    return BATCH in dim or LENGTH in dim


def dims_of_input(x: Node) -> tuple[Dim, ...]:
    """For `[batch, length, ...]`."""
    return filled([() if sample_of(shape_of(x)[0]) == 1 else (BATCH,), (LENGTH,), ()], shape_of(x))


def filled(dims: Sequence[Dim], shape: Sequence[Any]) -> tuple[Dim, ...]:
    """Gives the dimensions without tokens their sizes from the shape."""
    if len(dims) != len(shape) or any(not has_tokens(d) and type(n) is not int for d, n in zip(dims, shape)):  # noqa: B905
        raise Refusal("has a tensor whose width varies")
    return tuple(dim if has_tokens(dim) else (size,) for dim, size in zip(dims, shape, strict=True))


def sizes_of(dims: Iterable[Dim], batch: int, length: int) -> list[int]:
    """The shape, for these two sizes. A length of -1 gives -1 for its dimension, as `reshape` takes it."""
    values = {BATCH: batch, LENGTH: length}
    return [max(math.prod(values[each] if isinstance(each, str) else each for each in dim), -1) for dim in dims]


def reshaped(dims: Sequence[Dim], shape: Sequence[Any], batch: int, length: int) -> tuple[Dim, ...] | None:
    """The dimensions after a reshape, or None if that cuts the batch or the length."""
    factors: list[Any] = []
    for factor in (each for dim in dims for each in dim if each != 1):
        if factors and isinstance(factor, int) and isinstance(factors[-1], int):
            factors[-1] *= factor
        else:
            factors.append(factor)
    result = []
    for size in sample_of(tuple(shape)):
        dim = []
        while size > 1 and factors:
            value = {BATCH: batch, LENGTH: length}.get(factors[0], factors[0])
            if isinstance(factors[0], int) and value > size and value % size == 0:
                factors[0], value = value // size, size
                dim.append(size)
            else:
                dim.append(factors.pop(0))
            if size % value:
                return None
            size //= value
        result.append(tuple(dim))
    return None if factors else filled(result, shape)


def indexed(dims: Sequence[Dim], index: object) -> tuple[list[Dim], tuple[Any, ...]] | None:
    """The dimensions after `x[index]`, and that index for packed rows. None unless it takes whole batches in order."""
    entries = list(index) if isinstance(index, tuple) else [index]
    if not any(each is ... for each in entries):
        entries.append(...)
    place = next(i for i, each in enumerate(entries) if each is ...)
    entries[place : place + 1] = [slice(None)] * (len(dims) - sum(each is not None for each in entries) + 1)
    result, packed, remaining = list[Dim](), [], iter(dims)
    for entry in entries:
        dim = () if entry is None else next(remaining)
        if has_tokens(dim):  # The caller checks that the size stays.
            if not isinstance(entry, slice) or entry.step not in (None, 1):
                return None
            entry = slice(None)
        elif not (entry is None or isinstance(entry, slice) or type(entry) is int):
            return None
        packed.append(entry)
        result += [] if type(entry) is int else [dim]
    return result, tuple(packed)
