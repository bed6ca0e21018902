"""`dropout(activation(gate) * up)`: SwiGLU, GeGLU and their kin."""

from typing import Any

import torch
from torch.fx import Graph, Node

from leanops._convert.patterns.ir import effects, steps, views
from leanops._convert.patterns.ir.nodes import (
    dtype_of,
    first,
    is_contiguous,
    is_float,
    name_of,
    named,
    only_user,
    rewrite,
    same,
    shape_of,
)
from leanops._torch.graphs import example_of


def find_gates(graph: Graph) -> None:
    """Before activations join their products, which can then be one."""
    for node in named(graph, "mul"):
        operands: Any = node.args
        if len(operands) != 2 or node.kwargs or not all(map(is_float, operands)) or operands[0] is operands[1]:
            continue
        for activated, up in (operands, operands[::-1]):
            if _is_stage(activated, "activation") and only_user(activated) is node and _fits(activated, up, node):
                _with_dropout(rewrite(node, steps.gate, first(activated), up, **activated.kwargs, drop=None))
                break


def _is_stage(node: object, stage: str) -> bool:
    return isinstance(node, Node) and name_of(node) == "chain" and node.kwargs.keys() == {stage}


def _fits(activated: Node, up: Node, product: Node) -> bool:
    gate = first(activated)
    if not same(shape_of(gate), shape_of(up)) or example_of(gate).device != example_of(up).device:
        return False
    is_as_precise = len({dtype_of(each) == torch.float64 for each in (gate, up, product)}) == 1
    return is_as_precise and is_contiguous(product) and effects.can_sink(activated, product)


def _with_dropout(node: Node) -> None:
    user = only_user(node)
    if user and _is_stage(user, "drop") and effects.can_sink(node, user):
        rewrite(user, steps.gate, *node.args, activation=node.kwargs["activation"], **user.kwargs)


def pack_gates(graph: Graph) -> None:
    """The halves of one tensor get one gradient, which backward need not join."""
    for node in named(graph, "gate"):
        gate, up = origins = [views.origin_of(each) for each in list[Any](node.args)]
        whole, (*rows, width) = gate.source, shape_of(node)
        if whole is not up.source or gate.factor != 1 or up.factor != 1 or not isinstance(width, int):
            continue
        holds_both = is_float(whole) and same(shape_of(whole), [*rows, 2 * width]) and is_contiguous(whole)
        if holds_both and effects.is_unwritten(whole):
            strides = views.significant(shape_of(node), example_of(whole).stride())
            places = [views.placement(whole, origin.views) for origin in origins]
            if places in ([(strides, 0), (strides, width)], [(strides, width), (strides, 0)]):
                rewrite(node, steps.gate, whole, places[0] == (strides, 0), **node.kwargs)
