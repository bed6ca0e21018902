"""Takes out the calls that do nothing, and gives the rest the one spelling that the patterns know."""

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.nn import functional as F

from leanops._convert.patterns.ir import effects, memory
from leanops._convert.patterns.ir.nodes import call, first, name_of, named, only_user, replace, rewrite
from leanops._convert.patterns.ir.tensors import (
    before_upcast,
    dtype_of,
    give_same_size,
    is_cast,
    is_float,
    is_tensor,
    same,
    shape_of,
)
from leanops._ops.front import ops
from leanops._torch.graphs import constant_of, example_of

_OUT_OF_PLACE: dict[str, Any] = {
    "add_": torch.add,
    "sub_": torch.sub,
    "mul_": torch.mul,
    "div_": torch.div,
    "masked_fill_": torch.masked_fill,
    "relu_": torch.relu,
    "leanops.dropout_": ops.dropout.default,
}


def tidy(graph: Graph) -> None:
    """Simplifies the graph, and changes no value."""
    _fold_fixed_rates(graph)
    for node in list(graph.nodes):
        _as_method(node)
        if effects.is_idle_dropout(node) or (is_cast(node) and dtype_of(node) == dtype_of(first(node))):
            replace(node, first(node))
    for node in list(graph.nodes):
        _make_functional(node)
    _read_sizes_from_inputs(graph)
    effects.remove_unused(graph)


def einsums_as_matmuls(graph: Graph) -> None:
    """Writes as a matmul each einsum that multiplies two stacks of matrices."""
    for node in named(graph, "einsum"):
        _as_matmul(node)


def remove_round_trips(graph: Graph) -> None:
    """Patterns give results their stock dtype, which the stock code may go on to undo."""
    for node in list(graph.nodes) if effects.is_functional(graph) else ():
        if is_cast(node) and dtype_of(source := before_upcast(first(node))) == dtype_of(node):
            replace(node, source)


def _fold_fixed_rates(graph: Graph) -> None:
    """A rate is a number again if the code has used it in a way that holds for one value alone."""
    numbers = {node: number for node in graph.nodes if (number := constant_of(example_of(node))) is not None}
    for user in {user for node in numbers for user in node.users}:
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda each: numbers.get(each, each))


def _read_sizes_from_inputs(graph: Graph) -> None:
    """Asking an intermediate for its size would keep it in the graph."""
    sizes = [node for node in graph.nodes if node.op == "placeholder" and isinstance(example_of(node), torch.SymInt)]
    for node in named(graph, "size", "getitem", "add", "sub", "mul", "floordiv") if sizes else ():
        size = example_of(node)
        if isinstance(size, torch.SymInt) and (given := [each for each in sizes if give_same_size(each, node)]):
            replace(node, given[0])


def _as_method(node: Node) -> None:
    """Under a function mode, Dynamo records `x.split()` as `Tensor.split(x)`, and `a + b` as a method too."""
    name = getattr(node.target, "__name__", "")
    if node.op == "call_function" and node.args and is_tensor(node.args[0]) and getattr(Tensor, name, 0) is node.target:
        node.op, node.target = "call_method", name
    if node.target is torch.ops.aten.numpy_T:  # as later torches record `x.T`
        node.target, node.args = getattr, (node.args[0], "T")
    if node.target is torch.ops.aten.mT or (name_of(node) == "getattr" and node.args[1] == "mT"):
        node.op, node.target, node.args = "call_method", "transpose", (node.args[0], -1, -2)
    if (
        node.op == "call_method"
        and len(node.args) == 2
        and not node.kwargs
        and (name := str(node.target)).startswith("__")
    ):
        if function := getattr(operator, name, None):
            node.op, node.target = "call_function", function
        elif name.startswith("__r") and (function := getattr(operator, f"__{name[3:]}", None)):
            node.op, node.target, node.args = "call_function", function, node.args[::-1]


def _make_functional(node: Node) -> None:
    """An edit of a fresh tensor that nothing else reads only saves memory."""
    name = name_of(node)
    if name not in _OUT_OF_PLACE and not (name in ("relu", "silu") and effects.is_in_place(node)):
        return
    x = first(node)
    if name_of(x) not in memory.ALLOCATING or effects.writes(x) or only_user(x) is not node or not is_float(x):
        return
    others = [each for each in node.all_input_nodes if is_float(each)]
    if any(torch.promote_types(dtype_of(x), dtype_of(each)) != dtype_of(x) for each in others):
        return
    if name in _OUT_OF_PLACE:
        rewrite(node, _OUT_OF_PLACE[name], *node.args, **node.kwargs)
    else:
        rewrite(node, getattr(F, name), x)


def _as_matmul(node: Node) -> None:
    """An einsum of two stacks of matrices, as attention has, with the dimensions in any order."""
    if len(node.args) != 3 or not isinstance(node.args[0], str) or not all(map(is_float, node.args[1:])):
        return
    operands: Any = node.args[1:]
    dots = "0123456789"[: max(len(shape_of(operands[0])) - 2, 0)]
    found = re.fullmatch(r"(\w+),(\w+)->(\w+)", node.args[0].replace(" ", "").replace("...", dots))
    if not found:
        return
    left, right, result = terms = found.groups()
    batch = [letter for letter in result if letter in left and letter in right]
    row, column, inner = ({*one} & {*other} - {*batch} for one, other in ((left, result), (right, result), terms[:2]))
    ranks = [len(shape_of(each)) for each in (*operands, node)]
    if {*ranks, *map(len, terms), *(len({*each}) for each in terms)} != {len(batch) + 2}:
        return
    if not len(row) == len(column) == len(inner) == 1:
        return
    if not same(*([shape_of(each)[term.index(*inner)]] for each, term in zip(operands, terms, strict=False))):
        return  # einsum would broadcast.
    factors = (
        _ordered(node, operands[0], left, [*batch, *row, *inner]),
        _ordered(node, operands[1], right, [*batch, *inner, *column]),
    )
    letters = [*batch, *row, *column]
    like = example_of(node).permute([result.index(letter) for letter in letters])
    replace(node, _ordered(node, call(node, operator.matmul, *factors, like=like), letters, result))


def _ordered(before: Node, x: Node, given: Sequence[str], wanted: Sequence[str]) -> Node:
    order, kept = [given.index(letter) for letter in wanted], list(range(len(given)))
    if order == kept:
        return x
    if order[:-2] == kept[:-2]:
        return call(before, "transpose", x, -1, -2, like=example_of(x).mT)
    return call(before, "permute", x, *order, like=example_of(x).permute(order))
