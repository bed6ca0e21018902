"""Several GEMMs of one input become one. Query, key and value come in that order, for attention to read."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from leanops._convert.patterns.backward import may_get_a_gradient
from leanops._convert.patterns.ir import effects, views
from leanops._convert.patterns.ir.nodes import call, dtype_of, first, replace, requires_grad, shape_of
from leanops._convert.patterns.ir.steps import JoinedLinear, LinearEpilogue, Norm, Sdpa
from leanops._torch.graphs import example_of

_SMALL_WEIGHT = 2**21


def join_gemms(graph: Graph) -> None:
    """The parts of the joined result have other strides, so none may be written."""
    groups: dict[object, list[Node]] = defaultdict(list)
    for node, gemm in LinearEpilogue.all_in(graph):
        if not (gemm.weight and is_projection(node) and _is_worth_joining(node, gemm.weight, gemm.bias)):
            continue
        if not _feeds_a_norm(node) and effects.is_unwritten(node):
            dtypes = dtype_of(gemm.weight), dtype_of(gemm.bias or gemm.weight), dtype_of(node)
            groups[gemm.x, requires_grad(gemm.weight), dtypes].append(node)
    for attention, sdpa in Sdpa.all_in(graph):
        sources = [views.origin_of(each).source for each in (sdpa.query, sdpa.key, sdpa.value)]
        for group in list(groups.values()):
            if len(set(sources)) == 3 and set(sources) <= set(group):
                group[:] = [node for node in group if node not in sources]
                groups[attention] = sources
                break
    for group in groups.values():
        if len(group) > 1 and effects.is_undisturbed(min(group), max(group)):
            _join(group)


def is_projection(node: Node) -> bool:
    """Whether it is one or more GEMMs, with nothing after them but a bias."""
    if step := LinearEpilogue.at(node):
        return step.stages in (("weight",), ("weight", "bias")) and step.dtype == dtype_of(node)
    return JoinedLinear.at(node) is not None


def _is_worth_joining(node: Node, *parameters: Any) -> bool:
    """It copies the weights. A backward pass repays that, and so on a GPU do the launches saved, if they are small."""
    if any(each and each.op != "placeholder" for each in parameters) or not isinstance(shape_of(node)[-1], int):
        return False
    weight = example_of(parameters[0])
    is_cheap = weight.is_cuda and (weight.dtype != dtype_of(node) or weight.numel() <= _SMALL_WEIGHT)
    # Joined, a weight that backward never reaches would get zeros in place of None.
    return may_get_a_gradient(node) if example_of(node).requires_grad else bool(is_cheap)


def _feeds_a_norm(node: Node) -> bool:
    """The norm kernels would copy a part of a wider tensor, in both directions."""
    return any(Norm.at(user) or (views.is_view(user) and _feeds_a_norm(user)) for user in node.users)


def _join(group: list[Node]) -> None:
    start, widths = min(group), [shape_of(node)[-1] for node in group]
    gemms: list[Any] = [LinearEpilogue.at(node) for node in group]
    weights, biases = tuple(gemm.weight for gemm in gemms), tuple(gemm.bias for gemm in gemms)
    like = example_of(start).new_empty((*shape_of(start)[:-1], sum(widths)))
    whole = JoinedLinear(first(start), weights, biases, like.dtype).insert(start, like=like)
    # Unlike those of `split`, these parts may be edited in place.
    parts = call(start, torch.unsafe_split_with_sizes, whole, widths, -1, like=[example_of(node) for node in group])
    for node, part in [(node, call(start, operator.getitem, parts, i, like=node)) for i, node in enumerate(group)]:
        replace(node, part)
