"""Follows runs of views, by trying them on a tensor that has no data."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from leanops._convert.patterns.ir.nodes import RESHAPES, first, is_number, name_of, only_user, operand
from leanops._convert.patterns.ir.tensors import dtype_of, is_tensor, same, shape_of
from leanops._torch.graphs import example_of, sample_of

_VIEWS = {*RESHAPES, "transpose", "permute", "split", "unsafe_split_with_sizes", "chunk", "unbind", "getitem", "narrow"}
_VIEWS |= {"select", "squeeze", "unsqueeze", "movedim", "contiguous"}


class Origin(NamedTuple):
    """A tensor is `factor` times what the `views` make of `source`."""

    source: Node
    views: list[Node]
    factor: float


def is_view(node: Node) -> bool:
    """Whether it only rearranges its first argument. It may copy."""
    has_tensor_index = any(map(is_tensor, node.all_input_nodes[1:]))
    if name_of(node) not in _VIEWS or not isinstance(first(node), Node) or has_tensor_index:
        return False
    is_part = isinstance(example_of(first(node)), tuple | list) and is_view(first(node))
    return is_part or (is_tensor(first(node)) and (not is_tensor(node) or dtype_of(node) == dtype_of(first(node))))


def origin_of(node: Node) -> Origin:
    """Follows the node back through views, and through multiplications by a number."""
    views, factor = [], 1.0
    while True:
        if is_view(node):
            views.append(node)
        elif name_of(node) == "mul" and is_tensor(first(node)) and is_number(number := operand(node, 1, "other")):
            factor *= number
        else:
            return Origin(node, views[::-1], factor)
        node = first(node)


def placement(source: Node, views: list[Node]) -> tuple[tuple[int, ...], int] | None:
    """The strides and offset at which the views would find their values in a contiguous source, if they can."""
    # An offset that is a symbol has no one value.
    if any(len(node.all_input_nodes) > 1 and name_of(node) not in RESHAPES for node in views):
        return None
    try:
        value: Any = torch.empty(sample_of(tuple(shape_of(source))), device="meta")
        storage = value.untyped_storage()
        for node in views:
            args, kwargs = map_arg((node.args[1:], node.kwargs), lambda each: sample_of(example_of(each)))
            function = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
            value = value if name_of(node) == "contiguous" else function(value, *args, **kwargs)
    except (RuntimeError, TypeError, IndexError):
        return None
    if not isinstance(value, Tensor) or value.untyped_storage() is not storage:
        return None
    return significant(value.shape, value.stride()), int(value.storage_offset())


def significant(sizes: Any, strides: Any) -> tuple[int, ...]:
    """The strides of the sample, with zero for a dimension of one."""
    return tuple(0 if sample_of(size) == 1 else sample_of(step) for size, step in zip(sizes, strides, strict=True))


def last_same_as(source: Node, views: list[Node]) -> Node | None:
    """Goes on from the views through their only readers, and gives the last that is the source again."""
    views, found = list(views), None
    while (user := only_user(views[-1])) and is_view(user):
        views.append(user)
        if is_tensor(user) and same(shape_of(user), shape_of(source)):
            dense = torch.empty(sample_of(tuple(shape_of(source))), device="meta")
            if placement(source, views) == (significant(dense.shape, dense.stride()), 0):
                found = user
    return found
