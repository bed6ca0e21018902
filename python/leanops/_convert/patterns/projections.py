"""Several products of one input become one. Query, key and value come in that order, for attention to read."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from leanops._convert.patterns.backward import may_get_a_gradient
from leanops._convert.patterns.ir import effects, steps, views
from leanops._convert.patterns.ir.nodes import call, dtype_of, first, name_of, named, replace, shape_of
from leanops._torch.graphs import example_of

_SMALL_WEIGHT = 2**21


def join_projections(graph: Graph) -> None:
    """The parts of the joined result have other strides, so none may be written."""
    groups: dict[object, list[Node]] = defaultdict(list)
    for node in named(graph, "chain"):
        if is_projection(node) and _is_worth_joining(node) and not _feeds_a_norm(node) and effects.is_unwritten(node):
            weight = example_of(node.kwargs["weight"])  # type: ignore[arg-type]
            groups[first(node), weight.dtype, weight.requires_grad, dtype_of(node), _bias_dtype(node)].append(node)
    for attention in named(graph, "attend"):
        sources = [views.origin_of(each).source for each in attention.all_input_nodes[:3]]
        for group in list(groups.values()):
            if len(set(sources)) == 3 and set(sources) <= set(group):
                group[:] = [node for node in group if node not in sources]
                groups[attention] = sources
                break
    for group in groups.values():
        if len(group) > 1 and effects.is_undisturbed(min(group), max(group)):
            _join(group)


def is_projection(node: Node) -> bool:
    """Whether it is one or more products, with nothing after them but a bias."""
    if name_of(node) == "project":
        return True
    is_plain = name_of(node) == "chain" and {"weight", "dtype"} <= node.kwargs.keys() <= {"weight", "bias", "dtype"}
    return is_plain and node.kwargs["dtype"] == dtype_of(node)


def _bias_dtype(node: Node) -> torch.dtype:
    parameter: Any = node.kwargs.get("bias", node.kwargs["weight"])
    return dtype_of(parameter)


def _is_worth_joining(node: Node) -> bool:
    """It copies the weights. A backward pass repays that, and so on a GPU do the launches saved, if they are small."""
    parameters: list[Any] = [node.kwargs[name] for name in ("weight", "bias") if name in node.kwargs]
    if not all(each.op == "placeholder" for each in parameters) or not isinstance(shape_of(node)[-1], int):
        return False
    weight = example_of(parameters[0])
    is_cheap = weight.is_cuda and (weight.dtype != dtype_of(node) or weight.numel() <= _SMALL_WEIGHT)
    # Joined, a weight that backward never reaches would get zeros in place of None.
    return may_get_a_gradient(node) if example_of(node).requires_grad else bool(is_cheap)


def _feeds_a_norm(node: Node) -> bool:
    """The norm kernels would copy a part of a wider tensor, in both directions."""
    return any(name_of(user) == "normalise" or (views.is_view(user) and _feeds_a_norm(user)) for user in node.users)


def _join(group: list[Node]) -> None:
    start, widths = min(group), [shape_of(node)[-1] for node in group]
    weights, biases = ([node.kwargs.get(name) for node in group] for name in ("weight", "bias"))
    like = example_of(start).new_empty((*shape_of(start)[:-1], sum(widths)))
    whole = call(start, steps.project, first(start), weights=weights, biases=biases, dtype=like.dtype, like=like)
    # Unlike those of `split`, these parts may be edited in place.
    parts = call(start, torch.unsafe_split_with_sizes, whole, widths, -1, like=[example_of(node) for node in group])
    for node, part in [(node, call(start, operator.getitem, parts, i, like=node)) for i, node in enumerate(group)]:
        replace(node, part)
