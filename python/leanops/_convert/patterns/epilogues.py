"""Joins a GEMM, bias, activation, dropout and residual into one step, as far as each alone reads the last."""

from typing import Any

import torch
from torch.fx import Graph, Node

from leanops._convert.patterns.ir import effects
from leanops._convert.patterns.ir.nodes import first, is_rate, name_of, named, only_user, operand, replace
from leanops._convert.patterns.ir.steps import STAGES, LinearEpilogue, Norm
from leanops._convert.patterns.ir.tensors import (
    before_upcast,
    dtype_of,
    is_cast,
    is_contiguous,
    is_float,
    runs_along,
    same,
    shape_of,
)
from leanops._plans import Dropout
from leanops._torch.graphs import example_of, set_example


def dropout_of(node: Node, p: Any, key: Any) -> Dropout | None:
    """From a call of one of our ops. None if the call has an argument that the private ops lack."""
    if not is_rate(p) or node.kwargs.get("generator") is not None or node.kwargs.get("shared_dims"):
        return None
    return Dropout(p, key, node.kwargs.get("global_size"), node.kwargs.get("global_offset"))


def find_dropouts(graph: Graph) -> None:
    """Makes an epilogue of each dropout."""
    for node in named(graph, "leanops.dropout"):
        dropout = dropout_of(node, operand(node, 1, "p", 0.5), node.kwargs.get("key"))
        if dropout and is_float(node) and len(shape_of(node)) > 0 and operand(node, 2, "training", True) is True:
            LinearEpilogue(first(node), dropout=dropout).replace(node)


def join_epilogues(graph: Graph) -> None:
    """Joins each step to the one that gives its input. The joined call runs where its last stage did."""
    for node in list(graph.nodes):
        if step := LinearEpilogue.at(node):
            _extend(step, node)
        elif name_of(node) == "add" and len(node.args) == 2 and not node.kwargs and all(map(is_float, node.args)):
            _take_sum(node)
        elif is_cast(node):
            _take_cast(node)


def _extend(tail: LinearEpilogue, node: Node) -> bool:
    """Computes the node by the step that gives the tail's input, with the tail's stages added."""
    source = _before_private_upcast(tail.x)
    head = LinearEpilogue.at(source)
    if not head or only_user(tail.x) is not node or tail.x in (tail.bias, tail.residual):
        return False
    if STAGES.index(head.stages[-1]) >= STAGES.index(tail.stages[0]) or not effects.can_sink(source, node):
        return False
    head.update(head.replace(node), **{stage: getattr(tail, stage) for stage in tail.stages})
    for each in dict.fromkeys((tail.x, source)):
        node.graph.erase_node(each)
    return True


def _before_private_upcast(x: Node) -> Node:
    return before_upcast(x) if only_user(before_upcast(x)) is x else x


def _take_sum(node: Node) -> None:
    operands: Any = node.args
    # The later operand is the likelier to have no other draw between it and the sum.
    orders = sorted((operands, operands[::-1]), key=lambda pair: pair[0], reverse=True)
    is_double = dtype_of(node) == torch.float64
    if any((dtype_of(each) == torch.float64) != is_double for each in operands):
        return
    for x, bias in orders:
        if len(shape_of(x)) > 1 and runs_along(bias, x):
            step = LinearEpilogue(x, bias=bias)
            if not _extend(step, node) and _feeds_an_epilogue(node) and is_contiguous(x):
                step.replace(node)
            return
    left, right = map(example_of, operands)
    if left.dim() == 0 or not same(left.shape, right.shape) or left.device != right.device:
        return
    for x, residual in orders:
        head = LinearEpilogue.at(_before_private_upcast(x))
        if head and (head.weight or is_contiguous(head.x)) and _extend(LinearEpilogue(x, residual=residual), node):
            return
    x, residual = sorted(orders[0], key=lambda each: dtype_of(each).itemsize)
    if is_contiguous(x) and any(map(Norm.at, node.users)):
        LinearEpilogue(x, residual=residual).replace(node)


def _feeds_an_epilogue(node: Node) -> bool:
    step = LinearEpilogue.at(only_user(node))
    return step is not None and step.weight is None


def _take_cast(cast: Node) -> None:
    """Drops a cast back to the dtype that the op gives anyway. Any other rounds, and so stays."""
    node = first(cast)
    if not (step := LinearEpilogue.at(node)) or only_user(node) is not cast or step.residual:
        return
    if dtype_of(cast) == step.own_dtype and effects.is_undisturbed(node, cast):
        set_example(node, example_of(cast))
        replace(cast, node)
