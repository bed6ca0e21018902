"""Walks the arguments or the result of a call."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor


def leaves_of(tree: Any, only: tuple[type, ...] = ()) -> Iterator[Any]:
    """Yields the values in a tree of lists, tuples and mappings. With `only`, any other class is a leaf."""
    if _is_opened(tree, only):
        for each in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves_of(each, only)
    else:
        yield tree


def tensors_in(tree: object, only: tuple[type, ...] = ()) -> Iterator[Tensor]:
    """Yields the leaves that are tensors."""
    return (each for each in leaves_of(tree, only) if isinstance(each, Tensor))


def _is_opened(tree: object, only: tuple[type, ...]) -> bool:
    if only:
        return type(tree) in only
    return not isinstance(tree, Tensor) and isinstance(tree, Mapping | list | tuple)
