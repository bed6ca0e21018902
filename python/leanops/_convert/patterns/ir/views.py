"""Follows runs of views, by trying them on a tensor that has no data."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from leanops._convert.patterns.ir import effects
from leanops._convert.patterns.ir.nodes import (
    RESHAPES,
    call,
    dtype_of,
    first,
    is_contiguous,
    is_number,
    is_tensor,
    name_of,
    named,
    only_user,
    operand,
    same,
    shape_of,
)
from leanops._convert.patterns.ir.steps import FusedQkvSdpa, JoinedLinear, LinearEpilogue, Lora, Rope, Sdpa, Step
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
    if (
        name_of(node) not in _VIEWS
        or not isinstance(first(node), Node)
        or any(map(is_tensor, node.all_input_nodes[1:]))
    ):
        return False
    is_part = isinstance(example_of(first(node)), tuple | list) and is_view(first(node))
    return is_part or (is_tensor(first(node)) and (not is_tensor(node) or dtype_of(node) == dtype_of(first(node))))


def origin_of(node: Node) -> Origin:
    """Goes back through views, and products with a number."""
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
    value: Any = torch.empty(sample_of(tuple(shape_of(source))), device="meta")
    storage = value.untyped_storage()
    for node in views:
        if name_of(node) == "contiguous":
            continue
        args, kwargs = map_arg((node.args[1:], node.kwargs), lambda each: sample_of(example_of(each)))
        function = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
        try:
            value = (operator.getitem if name_of(node) == "getitem" else function)(value, *args, **kwargs)
        except (RuntimeError, TypeError):
            return None
    if not isinstance(value, Tensor) or value.untyped_storage() is not storage:
        return None
    return significant(value.shape, value.stride()), int(value.storage_offset())


def significant(sizes: Any, strides: Any) -> tuple[int, ...]:
    """The strides of the sample, with zero for a dimension of one."""
    return tuple(
        0 if size == 1 else step for size, step in zip(*sample_of((tuple(sizes), tuple(strides))), strict=True)
    )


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


def allow_other_layouts(graph: Graph) -> None:
    """Fusing gives some tensors other strides, which neither a `view` nor the block's caller must notice."""
    for node in named(graph, "view", "view_as"):
        keeps_dtype = not any(isinstance(each, torch.dtype) for each in node.args)
        if isinstance(node.target, str) and keeps_dtype and effects.is_unwritten(node):
            node.target = node.target.replace("view", "reshape") if not node.kwargs else node.target
    output, rearranged = graph.output_node(), _rearranged(graph)
    for node in filter(is_tensor, output.all_input_nodes):
        if name_of(node) == "positive":  # It goes to a key-value cache.
            output.replace_input_with(node, first(node))
            continue
        if node not in rearranged:
            continue
        # A stride that depends on the data has no sample.
        strides = [stride or 0 for stride in sample_of(example_of(node).stride())]
        order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        if is_contiguous(node):
            output.replace_input_with(node, call(output, "contiguous", node, like=node))
        elif is_contiguous(node, order):
            output.replace_input_with(node, call(output, _dense_in_order, node, tuple(order), like=node))


def _rearranged(graph: Graph) -> set[Node]:
    """The nodes whose strides may not be the stock code's."""
    found: set[Node] = set()
    for node in graph.nodes:
        has_own_layout = isinstance(Step.at(node), JoinedLinear | Sdpa | FusedQkvSdpa | Rope)
        is_row_major_now = isinstance(Step.at(node), Lora | LinearEpilogue) and not is_contiguous(node)
        inherits = not effects.forgets_layout(node) and not found.isdisjoint(node.all_input_nodes)
        if has_own_layout or is_row_major_now or inherits:
            found.add(node)
    return found


def _dense_in_order(x: Tensor, order: tuple[int, ...]) -> Tensor:
    rows = x.permute(order)
    return x if rows.is_contiguous() else rows.contiguous().movedim(tuple(range(x.dim())), order)
