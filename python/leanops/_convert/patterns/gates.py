"""`dropout(activation(gate) * up)`: SwiGLU, GeGLU and their kin."""

from typing import Any

import torch
from torch.fx import Graph, Node

from leanops._convert.patterns.ir import effects, views
from leanops._convert.patterns.ir.nodes import first, named, only_user
from leanops._convert.patterns.ir.steps import GatedActivation, LinearEpilogue
from leanops._convert.patterns.ir.tensors import dtype_of, is_contiguous, is_float, same, shape_of
from leanops._torch.graphs import example_of


def find_gates(graph: Graph) -> None:
    """Makes one step of each gated activation, with the dropout after it."""
    for node in named(graph, "mul"):
        operands: Any = node.args
        if len(operands) != 2 or node.kwargs or not all(map(is_float, operands)) or operands[0] is operands[1]:
            continue
        for activated, up in (operands, operands[::-1]):
            step = LinearEpilogue.at(activated)
            if step and step.activation and len(step.stages) == 1 and _fits(activated, up, node):
                gate = GatedActivation(step.x, up, step.activation)
                _take_dropout(gate.replace(node), gate)
                break


def _fits(activated: Node, up: Node, product: Node) -> bool:
    gate = first(activated)
    if only_user(activated) is not product:
        return False
    if not same(shape_of(gate), shape_of(up)) or example_of(gate).device != example_of(up).device:
        return False
    is_as_precise = len({dtype_of(each) == torch.float64 for each in (gate, up, product)}) == 1
    return is_as_precise and is_contiguous(product) and effects.can_sink(activated, product)


def _take_dropout(node: Node, gate: GatedActivation) -> None:
    user = only_user(node)
    if user and (step := LinearEpilogue.at(user)) and step.stages == ("dropout",) and effects.can_sink(node, user):
        gate.update(gate.replace(user), dropout=step.dropout)


def join_gate_halves(graph: Graph) -> None:
    """The halves of one tensor get one gradient, which backward need not join."""
    for node, step in GatedActivation.all_in(graph):
        gate, up = origins = [views.origin_of(each) for each in (step.gate, step.up) if isinstance(each, Node)]
        whole, (*rows, width) = gate.source, shape_of(node)
        if whole is not up.source or gate.factor != 1 or up.factor != 1 or not isinstance(width, int):
            continue
        holds_both = is_float(whole) and same(shape_of(whole), [*rows, 2 * width]) and is_contiguous(whole)
        if holds_both and effects.is_undisturbed(whole, node):
            strides = views.significant(shape_of(node), example_of(whole).stride())
            places = [views.placement(whole, origin.views) for origin in origins]
            if places in ([(strides, 0), (strides, width)], [(strides, width), (strides, 0)]):
                step.update(node, gate=whole, up=places[0] == (strides, 0))
