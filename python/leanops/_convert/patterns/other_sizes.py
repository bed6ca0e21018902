"""What a captured graph assumes of sizes with no guard to show it, since Dynamo takes a symbol never to be 1."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from leanops._convert.patterns.ir.nodes import first, named, operand
from leanops._convert.patterns.ir.tensors import is_tensor, shape_of
from leanops._torch.graphs import example_of

Outline = list[tuple[Any, ...]]
"""Each call that gives tensors, with its tensors and its constant arguments."""

_NUMBER = object()


def outline_of(graph: Graph) -> Outline:
    """It lasts when the graph is edited."""
    calls = [node for node in graph.nodes if node.op != "placeholder" and _tensors_of(node)]
    names: dict[Node, Any] = {node: node.name for node in graph.find_nodes(op="placeholder") if _tensors_of(node)}
    names |= {node: f"call {index}" for index, node in enumerate(calls)}
    return [
        (node.target, *map_arg((node.args, tuple(node.kwargs.items())), lambda each: names.get(each, _NUMBER)))
        for node in calls
    ]


def are_alike(one: Any, other: Any) -> bool:
    """Compares outlines. A size that is a symbol in one may be a constant in the other."""
    if isinstance(one, slice) and isinstance(other, slice):
        one, other = ((each.start, each.stop, each.step) for each in (one, other))
    if isinstance(one, tuple | list) and isinstance(other, tuple | list):
        return len(one) == len(other) and all(map(are_alike, one, other))
    return one is _NUMBER or other is _NUMBER or one is other or bool(one == other)


def may_squeeze_a_symbol(graph: Graph) -> bool:
    """Whether a tensor's rank would depend on the sizes of the call."""
    for node in named(graph, "squeeze", "squeeze_"):
        if is_tensor(first(node)) and (shape := shape_of(first(node))):
            given = operand(node, 1, "dim", range(len(shape)))
            dims = [given, *node.args[2:]] if isinstance(given, int | Node) else given
            if any(isinstance(dim, Node) or isinstance(shape[dim], torch.SymInt) for dim in dims):
                return True
    return False


def may_follow_a_one(node: Node) -> bool:
    """Whether the tensor's sizes may follow an input's size of 1, as in a mask of `[batch, 1, 1, length]`."""
    followers: set[Node] = set()
    for each in node.graph.nodes:
        sizes = [size for x in _tensors_of(each) for size in x.shape]
        has_one = any(type(size) is int and size == 1 for size in sizes)
        if each.op == "placeholder":  # Only the call's tensors have symbols. A weight's sizes stay.
            follows = has_one and any(isinstance(size, torch.SymInt) for size in sizes)
        else:  # Once a 1 has been broadcast, the size is another operand's.
            sources = [source in followers for source in each.all_input_nodes if _tensors_of(source)]
            follows = any(sources) and (has_one or all(sources))
        if follows:
            followers.add(each)
    return node in followers


def _tensors_of(node: Node) -> list[Tensor]:
    value = example_of(node)
    return [each for each in (value if isinstance(value, tuple | list) else [value]) if isinstance(each, Tensor)]
